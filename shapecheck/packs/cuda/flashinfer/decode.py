"""FlashInfer's `BatchDecodeWithPagedKVCacheWrapper`."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.cuda import gpu
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import shared, workspace
from shapecheck.vocabulary import Array, dtype, not_covered, planned, remembered, unknown, version_in

INIT = "flashinfer.BatchDecodeWithPagedKVCacheWrapper.__init__"
PLAN = "flashinfer.BatchDecodeWithPagedKVCacheWrapper.plan"
FIRST_GROUP_SIZES = (1, 2, 3, 4, 6, 8)
GROUP_SIZES = (*FIRST_GROUP_SIZES, 16)
CUDNN_WIDTHS = (128, 256)

TENSOR_CORES = Rule(
    "wrapper-needs-tensor-cores",
    "the plain decode kernel takes one token for each request, a few sizes of head group, and no fixed split",
    hint="construct the wrapper with use_tensor_cores=True",
    source=wrappers.SOURCE + "; include/flashinfer/utils.cuh",
    messages=("Unsupported group_size: ", "fixed_split_size is only supported by tensor core decode"),
)


@contract_for(INIT, aliases=["flashinfer.decode.BatchDecodeWithPagedKVCacheWrapper.__init__"])
def construct(
    self: Any,
    float_workspace_buffer: Shaped[Array, "..."],
    kv_layout: str = "NHD",
    use_cuda_graph: bool = False,
    use_tensor_cores: bool = False,
    paged_kv_indptr_buffer: Array | None = None,
    paged_kv_indices_buffer: Array | None = None,
    paged_kv_last_page_len_buffer: Array | None = None,
    backend: str = "auto",
    jit_args: Any = None,
    jit_kwargs: Any = None,
    *,
    batch_invariant: bool = False,
) -> Any:
    wrappers.check_wrapper(float_workspace_buffer, kv_layout)
    if use_cuda_graph:
        wrappers.check_buffers(paged_kv_indptr_buffer, paged_kv_indices_buffer, paged_kv_last_page_len_buffer)
    return remembered(wrappers.WORKSPACE_MARK)


def check_tokens_per_request(constructed: Any, q_len_per_req: int, head_dim: int) -> None:
    """Without tensor cores. From 0.7.2 the default backend hands several tokens to cuDNN, if the GPU is a Blackwell."""
    if constructed.backend != "auto" or head_dim not in CUDNN_WIDTHS or version_in("flashinfer", "<0.7.2"):
        require(q_len_per_req == 1, TENSOR_CORES)
    elif q_len_per_req != 1:
        require(gpu.is_in(">=10") and unknown("whether cuDNN takes the call is not known"), TENSOR_CORES)


# The options are in the order in which FlashInfer still takes them by position.
@contract_for(
    PLAN,
    aliases=[
        "flashinfer.BatchDecodeWithPagedKVCacheWrapper.begin_forward",
        "flashinfer.decode.BatchDecodeWithPagedKVCacheWrapper.plan",
        "flashinfer.decode.BatchDecodeWithPagedKVCacheWrapper.begin_forward",
    ],
)
def plan_batch(
    self: Any,
    indptr: Shaped[Array, "..."],
    indices: Shaped[Array, "..."],
    last_page_len: Shaped[Array, "..."],
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: Any = "float16",
    kv_data_type: Any = None,
    o_data_type: Any = None,
    data_type: Any = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    block_tables: Array | None = None,
    seq_lens: Array | None = None,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    *,
    window_right: int = 0,
    use_token_head_sf: bool = False,
    is_causal: bool | None = None,
    v_sf_swizzled: bool = False,
    has_sinks: bool | None = None,
) -> Any:
    if use_token_head_sf or v_sf_swizzled:
        not_covered("caches with scales of their own have no contract")
    constructed = planned(self, INIT)
    wrappers.check_backend(constructed)
    wrappers.check_pages(indptr, indices, last_page_len, page_size)
    # The plain kernel refuses int64, and with tensor cores the wrapper's own query offsets are int32.
    require(dtype(indptr) == "int32", wrappers.INDEX_FORM)
    require(num_qo_heads % num_kv_heads == 0, shared.HEAD_GROUPS, stop=True)
    if not constructed.use_tensor_cores:
        check_tokens_per_request(constructed, q_len_per_req, head_dim)
        require(fixed_split_size is None, TENSOR_CORES)
        if q_len_per_req == 1:
            group_sizes = FIRST_GROUP_SIZES if version_in("flashinfer", "<0.7.1") else GROUP_SIZES
            require(num_qo_heads // num_kv_heads in group_sizes, TENSOR_CORES)
    if constructed.use_cuda_graph:
        indices_buffer = constructed.paged_kv_indices_buffer
        last_page_buffer = constructed.paged_kv_last_page_len_buffer
        wrappers.check_fit(indptr, indices, last_page_len, indices_buffer, last_page_buffer)
        first_plan = planned(self, PLAN, first=True)
        require(q_len_per_req == first_plan.q_len_per_req, wrappers.GRAPH_PLAN)
    else:
        wrappers.check_page_dtypes(indptr, indices, last_page_len)
        wrappers.check_dense(indices, False)
        wrappers.check_dense(last_page_len, False)
    wrappers.check_dense(indptr, constructed.use_cuda_graph)
    if seq_lens is not None:
        require(seq_lens.numel() >= len(last_page_len), shared.LENGTH_COUNT)

    heads, requests = (num_qo_heads, num_kv_heads, head_dim), len(last_page_len)
    if not constructed.use_tensor_cores:
        workspace.check_plain_decode(constructed, heads, requests)
    elif not disable_split_kv and constructed.backend != "fa3":
        query_type = data_type if q_data_type is None else q_data_type
        is_fa2 = constructed.backend == "fa2" or (dtype(query_type) not in wrappers.FP8 and q_len_per_req == 1)
        if fixed_split_size is not None and fixed_split_size > 0:
            is_certain = is_fa2 and window_left < 0 and not constructed.use_cuda_graph
            workspace.check_fixed(constructed, heads, [q_len_per_req] * requests, indptr, fixed_split_size, is_certain)
        else:
            # From 0.7.3 a decode that fills the GPU is not split, even in a graph.
            is_certain = is_fa2 and q_len_per_req == 1 and version_in("flashinfer", "<0.7.3")
            workspace.check_chosen(constructed, heads, requests * q_len_per_req, requests, is_certain)
    return remembered(wrappers.PLAN_MARK)


@contract_for("flashinfer.decode.fast_decode_plan", aliases=["flashinfer.fast_decode_plan"])
def plan_quickly(
    self: Any,
    indptr: Shaped[Array, "..."],
    indices: Shaped[Array, "..."],
    last_page_len: Shaped[Array, "..."],
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: Any = None,
    kv_data_type: Any = None,
    data_type: Any = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Array | None = None,
) -> None:
    require(num_qo_heads % num_kv_heads == 0, shared.HEAD_GROUPS)
    require(dtype(indptr) == "int32", wrappers.INDEX_FORM)
    if global_override_indptr_cpu is None:
        wrappers.check_pages(indptr, indices, last_page_len, page_size)
    not_covered("fast_decode_plan's use of the wrapper's buffers has no contract")


def check_run(
    wrapper: Any,
    q: Array,
    paged_kv_cache: Any,
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
    window_left: int | None = None,
    q_len_per_req: int | None = None,
) -> Any:
    constructed = planned(wrapper, INIT)
    wrappers.check_backend(constructed)
    wrappers.check_tensors(q, paged_kv_cache)

    plan = planned(wrapper, PLAN)
    # The deprecated data_type stands in only for a dtype that is None, which q_data_type is not by default.
    q_data_type = plan.data_type if plan.q_data_type is None else plan.q_data_type
    default_kv_type = q_data_type if plan.data_type is None else plan.data_type
    kv_data_type = default_kv_type if plan.kv_data_type is None else plan.kv_data_type
    wrappers.check_dtypes(q, paged_kv_cache, q_data_type, kv_data_type)
    wrappers.check_rows(q, len(plan.last_page_len) * plan.q_len_per_req)
    if q_len_per_req is not None:
        require(q_len_per_req == plan.q_len_per_req, wrappers.PLANNED_ROWS)
    wrappers.check_sizes(q, paged_kv_cache, constructed, plan, plan.head_dim, plan.head_dim)
    wrappers.check_page_ids(paged_kv_cache, plan.indptr, plan.indices)
    wrappers.check_outputs(q, paged_kv_cache, out, lse, window_left, plan)
    return wrappers.result_of(q, paged_kv_cache, plan.o_data_type, return_lse)


@contract_for(
    "flashinfer.BatchDecodeWithPagedKVCacheWrapper.run",
    aliases=["flashinfer.decode.BatchDecodeWithPagedKVCacheWrapper.run"],
)
def run(
    self: Any,
    q: Shaped[Array, "tokens heads width"],
    paged_kv_cache: Any,
    *args: Any,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
    enable_pdl: bool | None = None,
    window_left: int | None = None,
    sinks: Array | None = None,
    q_len_per_req: int | None = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    kv_cache_sf: Any = None,
) -> Any:
    if kv_cache_sf is not None:
        not_covered("caches with scales of their own have no contract")
    wrappers.check_no_sinks(sinks)
    return check_run(self, q, paged_kv_cache, out, lse, return_lse, window_left, q_len_per_req)

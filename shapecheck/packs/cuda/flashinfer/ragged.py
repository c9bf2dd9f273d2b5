"""FlashInfer's `BatchPrefillWithRaggedKVCacheWrapper`."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.packs.cuda import flash_checks as flash
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import masks, shared, workspace
from shapecheck.vocabulary import (
    Array,
    contiguous,
    differences,
    dtype,
    itemsize,
    lengths,
    not_covered,
    on_device,
    planned,
    remembered,
    same_values,
    version_in,
)

INIT = "flashinfer.BatchPrefillWithRaggedKVCacheWrapper.__init__"
PLAN = "flashinfer.BatchPrefillWithRaggedKVCacheWrapper.plan"
BACKENDS = (*wrappers.BACKENDS, "cutlass")
CUTLASS_WIDTHS = ((64, 64), (128, 128), (192, 128))
CUTLASS_TILES = 131072


@contract_for(INIT, aliases=["flashinfer.prefill.BatchPrefillWithRaggedKVCacheWrapper.__init__"])
def construct(
    self: Any,
    float_workspace_buffer: Shaped[Array, "..."],
    kv_layout: str = "NHD",
    use_cuda_graph: bool = False,
    qo_indptr_buf: Array | None = None,
    kv_indptr_buf: Array | None = None,
    custom_mask_buf: Array | None = None,
    mask_indptr_buf: Array | None = None,
    backend: str = "auto",
    jit_args: Any = None,
    jit_kwargs: Any = None,
    variant_owns_mask: bool = False,
    *,
    batch_invariant: bool = False,
) -> Any:
    require(kv_layout in wrappers.LAYOUTS, wrappers.LAYOUT, stop=True)
    if use_cuda_graph:
        require(kv_indptr_buf is not None, wrappers.GRAPH_BUFFERS, stop=True)
        wrappers.check_query_buffer(qo_indptr_buf, kv_indptr_buf)
    return remembered(wrappers.WORKSPACE_MARK)


def covered_backend(constructed: Any) -> str:
    backend: str = constructed.backend
    if backend not in BACKENDS or constructed.batch_invariant:
        not_covered("this backend of FlashInfer has no contract")
    return backend


def check_cutlass_plan(qo_indptr: Array, kv_indptr: Array, num_qo_heads: int) -> None:
    """It is made by a kernel."""
    require(dtype(qo_indptr) == "int32", wrappers.INDEX_FORM)
    if version_in("flashinfer", "<0.7.1"):
        require(on_device(qo_indptr, kv_indptr), flash.ON_DEVICE)
    tiles = num_qo_heads * sum([(rows + 255) // 256 for rows in differences(lengths(qo_indptr))])
    require(tiles <= CUTLASS_TILES, wrappers.TILES)


def check_host_copy(offsets: Array, host_copy: Array | None) -> None:
    """The plan is made from the copy, and the kernel reads the original."""
    if host_copy is not None:
        require(host_copy.ndim == 1 and dtype(host_copy) == dtype(offsets), wrappers.INDEX_FORM, stop=True)
        require(len(host_copy) == len(offsets), shared.LENGTH_COUNT, stop=True)
        require(same_values(host_copy, offsets), wrappers.PLANNED_ROWS)


@contract_for(
    PLAN,
    aliases=[
        "flashinfer.BatchPrefillWithRaggedKVCacheWrapper.begin_forward",
        "flashinfer.prefill.BatchPrefillWithRaggedKVCacheWrapper.plan",
        "flashinfer.prefill.BatchPrefillWithRaggedKVCacheWrapper.begin_forward",
    ],
)
def plan_batch(
    self: Any,
    qo_indptr: Shaped[Array, "..."],
    kv_indptr: Shaped[Array, "..."],
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim_qk: int,
    head_dim_vo: int | None = None,
    custom_mask: Array | None = None,
    packed_custom_mask: Array | None = None,
    causal: bool = False,
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    q_data_type: Any = "float16",
    kv_data_type: Any = None,
    o_data_type: Any = None,
    non_blocking: bool = True,
    prefix_len_ptr: Array | None = None,
    token_pos_in_items_ptr: Array | None = None,
    token_pos_in_items_len: int = 0,
    max_item_len_ptr: Array | None = None,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    seq_lens: Array | None = None,
    seq_lens_q: Array | None = None,
    max_token_per_sequence: int | None = None,
    max_sequence_kv: int | None = None,
    v_indptr: Array | None = None,
    o_indptr: Array | None = None,
    qo_indptr_cpu: Array | None = None,
    kv_indptr_cpu: Array | None = None,
    uniform_q_len: int | None = None,
    use_token_head_sf: bool = False,
    *,
    has_sinks: bool | None = None,
) -> Any:
    if use_token_head_sf or v_indptr is not None or o_indptr is not None:
        not_covered("scaled keys, and values or outputs with offsets of their own, have no contract")
    require(num_qo_heads % num_kv_heads == 0, shared.HEAD_GROUPS, stop=True)
    constructed = planned(self, INIT)
    backend = covered_backend(constructed)
    wrappers.check_flat(kv_indptr)
    require(len(qo_indptr) > 1, wrappers.EMPTY_BATCH, stop=True)
    wrappers.check_query_form(qo_indptr, kv_indptr)
    query_ends, key_ends = lengths(qo_indptr), lengths(kv_indptr)
    wrappers.check_offsets(query_ends)
    wrappers.check_offsets(key_ends)
    use_cuda_graph = constructed.use_cuda_graph
    wrappers.check_dense(qo_indptr, use_cuda_graph)
    wrappers.check_dense(kv_indptr, use_cuda_graph)
    check_host_copy(qo_indptr, qo_indptr_cpu)
    check_host_copy(kv_indptr, kv_indptr_cpu)
    key_lengths = differences(key_ends)
    flash.check_advice(query_ends, key_lengths, causal)
    value_width = head_dim_qk if head_dim_vo is None else head_dim_vo
    wrappers.check_widths(head_dim_qk, value_width)
    if backend == "cutlass":
        require((head_dim_qk, value_width) in CUTLASS_WIDTHS, shared.HEAD_SIZE)
        check_cutlass_plan(qo_indptr, kv_indptr, num_qo_heads)
        require(window_left < 0, masks.BACKEND)
    if use_cuda_graph:
        require(dtype(constructed.qo_indptr_buf) == dtype(kv_indptr), wrappers.INDEX_FORM)
        require(dtype(constructed.kv_indptr_buf) == dtype(kv_indptr), wrappers.INDEX_FORM)
        require(len(qo_indptr) == len(constructed.qo_indptr_buf), wrappers.GRAPH_PLAN)
        first_plan = planned(self, PLAN, first=True)
        wrappers.check_growth(qo_indptr, first_plan.qo_indptr)

    masks.check_no_items(prefix_len_ptr)
    is_masked = custom_mask is not None or packed_custom_mask is not None
    if is_masked:
        masks.check_mask(constructed, custom_mask, packed_custom_mask, qo_indptr, key_lengths)
    if not disable_split_kv and backend in ("auto", "fa2"):
        is_fa2 = workspace.is_fa2(backend, is_masked, q_data_type, kv_data_type)
        heads = (num_qo_heads, num_kv_heads, value_width)
        if fixed_split_size is not None and fixed_split_size > 0:
            is_certain = is_fa2 and window_left < 0 and not use_cuda_graph
            query_lengths = differences(query_ends)
            workspace.check_fixed(constructed, heads, query_lengths, kv_indptr, fixed_split_size, is_certain)
        else:
            rows = query_ends[-1]
            workspace.check_chosen(constructed, heads, rows, len(query_ends) - 1, is_fa2 and not uniform_q_len)
    return remembered(wrappers.PLAN_MARK)


def check_keys(k: Array, kv_layout: str, num_kv_heads: int, planned_keys: int) -> None:
    head_axis, token_axis = (0, 1) if kv_layout == "HND" else (1, 0)
    if k.shape[head_axis] != num_kv_heads and k.shape[token_axis] == num_kv_heads:
        require(k.shape[head_axis] == num_kv_heads, wrappers.LAYOUT)
    else:
        require(k.shape[head_axis] == num_kv_heads, wrappers.PLANNED_SHAPE)
        require(k.shape[token_axis] >= planned_keys, flash.ROWS)


def check_widths(q: Array, k: Array, v: Array, head_dim_qk: int, head_dim_vo: int | None) -> None:
    value_width = head_dim_qk if head_dim_vo is None else head_dim_vo
    require(q.shape[-1] == head_dim_qk, wrappers.PLANNED_SHAPE)
    require(k.shape[-1] == head_dim_qk, wrappers.PLANNED_SHAPE)
    require(v.shape[-1] == value_width, wrappers.PLANNED_SHAPE)


def check_dtypes(q: Array, k: Array, q_data_type: Any, kv_data_type: Any) -> None:
    require(dtype(q) == dtype(q_data_type), wrappers.PLANNED_DTYPE)
    if kv_data_type is None:
        require(dtype(k) == dtype(q_data_type), wrappers.PLANNED_DTYPE)
    else:
        require(dtype(k) == dtype(kv_data_type), wrappers.PLANNED_DTYPE)


def result_dtype(q: Array, o_data_type: Any, has_out: bool) -> str:
    """Before 0.7.0 the planned dtype only bound a buffer that the caller gave."""
    if o_data_type is None and itemsize(q) > 1:
        return dtype(q)
    planned_type = dtype(q) if o_data_type is None else dtype(o_data_type)
    is_planned = has_out if version_in("flashinfer", "<0.7.0") else itemsize(planned_type) > 1
    return planned_type if is_planned else "bfloat16" if itemsize(q) == 1 else dtype(q)


def check_run(
    wrapper: Any,
    q: Array,
    k: Array,
    v: Array,
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
    lse_layout: str = "NH",
) -> Any:
    require(k.shape[:-1] == v.shape[:-1], common.KEY_VALUE)
    require(dtype(k) == dtype(v), shared.MIXED_DTYPES)
    require(on_device(q, k, v, out, lse), flash.ON_DEVICE)
    wrappers.check_last_axis(q)
    wrappers.check_last_axis(k)
    wrappers.check_last_axis(v)
    constructed = planned(wrapper, INIT)
    backend = covered_backend(constructed)

    plan = planned(wrapper, PLAN)
    check_dtypes(q, k, plan.q_data_type, plan.kv_data_type)
    wrappers.check_rows(q, lengths(plan.qo_indptr)[-1])
    head_axis = 1
    require(q.shape[head_axis] == plan.num_qo_heads, wrappers.PLANNED_SHAPE)
    check_widths(q, k, v, plan.head_dim_qk, plan.head_dim_vo)
    planned_keys = lengths(plan.kv_indptr)[-1]
    check_keys(k, constructed.kv_layout, plan.num_kv_heads, planned_keys)

    tokens, heads, _ = q.shape
    heads_first = return_lse and lse_layout == "HN"
    output_dtype = result_dtype(q, plan.o_data_type, out is not None)
    if out is not None:
        result_shape = (tokens, heads, v.shape[-1])
        require(out.shape == result_shape, shared.OUTPUT)
        require(dtype(out) == output_dtype, shared.OUTPUT)
        if backend == "fa2":
            require(contiguous(out), shared.NOT_CONTIGUOUS)
    if lse is not None:
        lse_shape = (heads, tokens) if heads_first else (tokens, heads)
        require(lse.shape == lse_shape and dtype(lse) == "float32", shared.OUTPUT)
        require(contiguous(lse), shared.NOT_CONTIGUOUS)
    return wrappers.described(tokens, heads, v.shape[-1], output_dtype, return_lse, heads_first)


@contract_for(
    "flashinfer.BatchPrefillWithRaggedKVCacheWrapper.run",
    aliases=["flashinfer.prefill.BatchPrefillWithRaggedKVCacheWrapper.run"],
)
def run(
    self: Any,
    q: Shaped[Array, "tokens heads width"],
    k: Shaped[Array, "_ _ _"],
    v: Shaped[Array, "_ _ _"],
    *args: Any,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    o_scale: Any = None,
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
    lse_base: str = "log2",
    lse_layout: str = "NH",
    enable_pdl: bool | None = None,
    kv_cache_sf: Any = None,
) -> Any:
    if kv_cache_sf is not None:
        not_covered("caches with scales of their own have no contract")
    return check_run(self, q, k, v, out, lse, return_lse, lse_layout)

"""FlashInfer's `BatchPrefillWithPagedKVCacheWrapper`."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import contract_for, require
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import masks, shared, workspace
from shapecheck.vocabulary import Array, differences, lengths, not_covered, planned, remembered

INIT = "flashinfer.BatchPrefillWithPagedKVCacheWrapper.__init__"
PLAN = "flashinfer.BatchPrefillWithPagedKVCacheWrapper.plan"


@contract_for(INIT, aliases=["flashinfer.prefill.BatchPrefillWithPagedKVCacheWrapper.__init__"])
def construct(
    self: Any,
    float_workspace_buffer: Shaped[Array, "..."],
    kv_layout: str = "NHD",
    use_cuda_graph: bool = False,
    qo_indptr_buf: Array | None = None,
    paged_kv_indptr_buf: Array | None = None,
    paged_kv_indices_buf: Array | None = None,
    paged_kv_last_page_len_buf: Array | None = None,
    custom_mask_buf: Array | None = None,
    mask_indptr_buf: Array | None = None,
    backend: str = "auto",
    jit_args: Any = None,
    jit_kwargs: Any = None,
    variant_owns_mask: bool = False,
    max_total_num_rows: int | None = None,
    *,
    batch_invariant: bool = False,
) -> Any:
    wrappers.check_wrapper(float_workspace_buffer, kv_layout)
    if use_cuda_graph:
        wrappers.check_buffers(paged_kv_indptr_buf, paged_kv_indices_buf, paged_kv_last_page_len_buf)
        wrappers.check_query_buffer(qo_indptr_buf, paged_kv_indptr_buf)
    else:
        require(max_total_num_rows is None, wrappers.GRAPH_BUFFERS, stop=True)
    return remembered(wrappers.WORKSPACE_MARK)


@contract_for(
    PLAN,
    aliases=[
        "flashinfer.BatchPrefillWithPagedKVCacheWrapper.begin_forward",
        "flashinfer.prefill.BatchPrefillWithPagedKVCacheWrapper.plan",
        "flashinfer.prefill.BatchPrefillWithPagedKVCacheWrapper.begin_forward",
    ],
)
def plan_batch(
    self: Any,
    qo_indptr: Shaped[Array, "..."],
    paged_kv_indptr: Shaped[Array, "..."],
    paged_kv_indices: Shaped[Array, "..."],
    paged_kv_last_page_len: Shaped[Array, "..."],
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim_qk: int,
    page_size: int,
    head_dim_vo: int | None = None,
    custom_mask: Array | None = None,
    packed_custom_mask: Array | None = None,
    causal: bool = False,
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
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
    seq_lens: Array | None = None,
    seq_lens_q: Array | None = None,
    block_tables: Array | None = None,
    max_token_per_sequence: int | None = None,
    max_sequence_kv: int | None = None,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    uniform_q_len: int | None = None,
    use_token_head_sf: bool = False,
    *,
    v_sf_swizzled: bool = False,
    has_sinks: bool | None = None,
) -> Any:
    if use_token_head_sf or v_sf_swizzled:
        not_covered("caches with scales of their own have no contract")
    constructed = planned(self, INIT)
    wrappers.check_backend(constructed)
    wrappers.check_pages(paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size)
    wrappers.check_queries(qo_indptr, paged_kv_indptr)
    require(num_qo_heads % num_kv_heads == 0, shared.HEAD_GROUPS)
    if constructed.use_cuda_graph:
        wrappers.check_fit(
            paged_kv_indptr,
            paged_kv_indices,
            paged_kv_last_page_len,
            constructed.paged_kv_indices_buf,
            constructed.paged_kv_last_page_len_buf,
        )
        if constructed.max_total_num_rows is None:
            first_plan = planned(self, PLAN, first=True)
            wrappers.check_growth(qo_indptr, first_plan.qo_indptr)
        else:
            require(lengths(qo_indptr)[-1] <= constructed.max_total_num_rows, wrappers.GRAPH_PLAN)
    else:
        wrappers.check_page_dtypes(paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len)
        wrappers.check_dense(paged_kv_indices, False)
        wrappers.check_dense(paged_kv_last_page_len, False)
    wrappers.check_dense(qo_indptr, constructed.use_cuda_graph)
    wrappers.check_dense(paged_kv_indptr, constructed.use_cuda_graph)
    if seq_lens is not None:
        require(seq_lens.numel() >= len(paged_kv_last_page_len), shared.LENGTH_COUNT)
    value_width = head_dim_qk if head_dim_vo is None else head_dim_vo
    wrappers.check_widths(head_dim_qk, value_width)

    masks.check_no_items(prefix_len_ptr)
    is_masked = custom_mask is not None or packed_custom_mask is not None
    if is_masked:
        by_request = zip(differences(lengths(paged_kv_indptr)), lengths(paged_kv_last_page_len), strict=False)
        key_lengths = [max((pages - 1) * page_size + last, 0) for pages, last in by_request]
        masks.check_mask(constructed, custom_mask, packed_custom_mask, qo_indptr, key_lengths)
    if not disable_split_kv and constructed.backend != "fa3":
        is_fa2 = workspace.is_fa2(constructed.backend, is_masked, q_data_type, kv_data_type)
        heads = (num_qo_heads, num_kv_heads, value_width)
        if fixed_split_size is not None and fixed_split_size > 0:
            is_certain = is_fa2 and window_left < 0 and not constructed.use_cuda_graph
            query_lengths = differences(lengths(qo_indptr))
            workspace.check_fixed(constructed, heads, query_lengths, paged_kv_indptr, fixed_split_size, is_certain)
        else:
            rows = lengths(qo_indptr)[-1] if constructed.max_total_num_rows is None else constructed.max_total_num_rows
            workspace.check_chosen(constructed, heads, rows, len(qo_indptr) - 1, is_fa2 and not uniform_q_len)
    return remembered(wrappers.PLAN_MARK)


def check_run(
    wrapper: Any,
    q: Array,
    paged_kv_cache: Any,
    out: Array | None = None,
    lse: Array | None = None,
    return_lse: bool = False,
    lse_layout: str = "NH",
    window_left: int | None = None,
) -> Any:
    constructed = planned(wrapper, INIT)
    wrappers.check_backend(constructed)
    wrappers.check_tensors(q, paged_kv_cache)

    plan = planned(wrapper, PLAN)
    kv_data_type = plan.q_data_type if plan.kv_data_type is None else plan.kv_data_type
    wrappers.check_dtypes(q, paged_kv_cache, plan.q_data_type, kv_data_type)
    wrappers.check_rows(q, lengths(plan.qo_indptr)[-1])
    value_width = plan.head_dim_qk if plan.head_dim_vo is None else plan.head_dim_vo
    wrappers.check_sizes(q, paged_kv_cache, constructed, plan, plan.head_dim_qk, value_width)
    wrappers.check_page_ids(paged_kv_cache, plan.paged_kv_indptr, plan.paged_kv_indices)
    heads_first = return_lse and lse_layout == "HN"
    wrappers.check_outputs(q, paged_kv_cache, out, lse, window_left, plan, heads_first)
    return wrappers.result_of(q, paged_kv_cache, plan.o_data_type, return_lse, heads_first)


@contract_for(
    "flashinfer.BatchPrefillWithPagedKVCacheWrapper.run",
    aliases=["flashinfer.prefill.BatchPrefillWithPagedKVCacheWrapper.run"],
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
    lse_base: str = "log2",
    lse_layout: str = "NH",
    enable_pdl: bool | None = None,
    window_left: int | None = None,
    sinks: Array | None = None,
    kv_cache_sf: Any = None,
    skip_softmax_threshold_scale_factor: float | None = None,
    use_fp16_softmax: bool | None = None,
    uses_spcompress: bool | None = None,
) -> Any:
    if kv_cache_sf is not None:
        not_covered("caches with scales of their own have no contract")
    wrappers.check_no_sinks(sinks)
    return check_run(self, q, paged_kv_cache, out, lse, return_lse, lse_layout, window_left)

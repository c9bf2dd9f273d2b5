"""FlashInfer's `MultiLevelCascadeAttentionWrapper`, which holds a prefill wrapper for each level."""

from typing import Any

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.packs.cuda.flashinfer import checks as wrappers
from shapecheck.packs.cuda.flashinfer import shared, workspace
from shapecheck.vocabulary import Array, lengths, planned, remembered, unknown

INIT = "flashinfer.MultiLevelCascadeAttentionWrapper.__init__"
PLAN = "flashinfer.MultiLevelCascadeAttentionWrapper.plan"
PLAN_MARK = "_batch_prefill_wrappers.0." + wrappers.PLAN_MARK

LEVELS = Rule(
    "wrapper-level-count",
    "each list has one tensor for each level of the cascade",
    hint="list the shared levels first, and the requests' own pages last",
    source=wrappers.SOURCE,
)


@contract_for(INIT, aliases=["flashinfer.cascade.MultiLevelCascadeAttentionWrapper.__init__"])
def construct(
    self: Any,
    num_levels: int,
    float_workspace_buffer: Shaped[Array, "..."],
    kv_layout: str = "NHD",
    use_cuda_graph: bool = False,
    qo_indptr_buf_arr: Any = None,
    paged_kv_indptr_buf_arr: Any = None,
    paged_kv_indices_buf_arr: Any = None,
    paged_kv_last_page_len_buf_arr: Any = None,
) -> Any:
    wrappers.check_wrapper(float_workspace_buffer, kv_layout)
    if use_cuda_graph:
        check_buffer_list(qo_indptr_buf_arr, num_levels)
        check_buffer_list(paged_kv_indptr_buf_arr, num_levels)
        check_buffer_list(paged_kv_indices_buf_arr, num_levels)
        check_buffer_list(paged_kv_last_page_len_buf_arr, num_levels)
        for level in range(num_levels):
            wrappers.check_buffers(
                paged_kv_indptr_buf_arr[level], paged_kv_indices_buf_arr[level], paged_kv_last_page_len_buf_arr[level]
            )
            wrappers.check_query_buffer(qo_indptr_buf_arr[level], paged_kv_indptr_buf_arr[level])
    return remembered()


def check_buffer_list(buffers: Any, num_levels: int) -> None:
    require(buffers is not None, wrappers.GRAPH_BUFFERS, stop=True)
    require(len(buffers) == num_levels, LEVELS, stop=True)


@contract_for(
    PLAN,
    aliases=[
        "flashinfer.MultiLevelCascadeAttentionWrapper.begin_forward",
        "flashinfer.cascade.MultiLevelCascadeAttentionWrapper.plan",
        "flashinfer.cascade.MultiLevelCascadeAttentionWrapper.begin_forward",
    ],
)
def plan_batch(
    self: Any,
    qo_indptr_arr: Any,
    paged_kv_indptr_arr: Any,
    paged_kv_indices_arr: Any,
    paged_kv_last_page_len: Any,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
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
) -> Any:
    constructed = planned(self, INIT)
    levels = len(qo_indptr_arr)
    require(levels == constructed.num_levels, LEVELS, stop=True)
    require(len(paged_kv_indptr_arr) == levels and len(paged_kv_indices_arr) == levels, LEVELS, stop=True)
    require(len(paged_kv_last_page_len) == levels, LEVELS, stop=True)
    require(num_qo_heads % num_kv_heads == 0, shared.HEAD_GROUPS)
    wrappers.check_widths(head_dim, head_dim)
    require(unknown("the workspace that a cascade needs is not worked out"), workspace.SIZE)
    for level in range(levels):
        level_qo_indptr, level_kv_indptr = qo_indptr_arr[level], paged_kv_indptr_arr[level]
        level_indices, level_last_page_len = paged_kv_indices_arr[level], paged_kv_last_page_len[level]
        wrappers.check_pages(level_kv_indptr, level_indices, level_last_page_len, page_size)
        wrappers.check_queries(level_qo_indptr, level_kv_indptr)
        if constructed.use_cuda_graph:
            indices_buffer = constructed.paged_kv_indices_buf_arr[level]
            last_page_buffer = constructed.paged_kv_last_page_len_buf_arr[level]
            wrappers.check_fit(level_kv_indptr, level_indices, level_last_page_len, indices_buffer, last_page_buffer)
            first_plan = planned(self, PLAN, first=True)
            wrappers.check_growth(level_qo_indptr, first_plan.qo_indptr_arr[level])
        else:
            wrappers.check_page_dtypes(level_kv_indptr, level_indices, level_last_page_len)
    return remembered(PLAN_MARK)


@contract_for(
    "flashinfer.MultiLevelCascadeAttentionWrapper.run",
    aliases=[
        "flashinfer.MultiLevelCascadeAttentionWrapper.forward",
        "flashinfer.cascade.MultiLevelCascadeAttentionWrapper.run",
        "flashinfer.cascade.MultiLevelCascadeAttentionWrapper.forward",
    ],
)
def run(self: Any, q: Shaped[Array, "tokens heads width"], paged_kv_cache: Any) -> Any:
    wrappers.check_tensors(q, paged_kv_cache)

    constructed = planned(self, INIT)
    plan = planned(self, PLAN)
    kv_data_type = plan.q_data_type if plan.kv_data_type is None else plan.kv_data_type
    wrappers.check_dtypes(q, paged_kv_cache, plan.q_data_type, kv_data_type)
    wrappers.check_sizes(q, paged_kv_cache, constructed, plan, plan.head_dim, plan.head_dim)
    for level in range(len(plan.qo_indptr_arr)):
        wrappers.check_rows(q, lengths(plan.qo_indptr_arr[level])[-1])
        wrappers.check_page_ids(paged_kv_cache, plan.paged_kv_indptr_arr[level], plan.paged_kv_indices_arr[level])
    return wrappers.result_of(q, paged_kv_cache, None, False)

"""`torch_npu.atb.npu_ring_mla`. `output` and `softmax_lse` belong to its in-place overload."""

from jaxtyping import Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend import sources
from shapecheck.packs.ascend.attention import checks as shared
from shapecheck.packs.ascend.attention import mask_values, masks
from shapecheck.packs.ascend.attention.atb_arithmetic import packed_spans
from shapecheck.packs.ascend.attention.fused_checks import ROPE_SHAPE, ROPE_WIDTH
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import Request, Scoring, attend_all, merge
from shapecheck.vocabulary import Array, chip, dtype, on_host, tensor

WIDTH = 128
TILE = (512, 512)

OPTION = Rule(
    "unknown-ring-option",
    "the kernel does not have this option",
    hint="leave it out for the default; kernel_type_default is documented but refused",
    source=sources.WRAPPERS + " and ATB's ring_mla_operation.cpp",
    messages=("Ring MLA only supports",),
)
TILE_MASK = Rule(
    "mask-not-512",
    "the causal mask is one 512 by 512 tile, whatever the lengths; any other is misread",
    hint="pass triu(ones(512, 512), 1) in the query's dtype, with -inf for 1 in float16",
    source="source: ascend-transformer-boost ddcc8b6, the ring_mla kernels step through the mask in rows of 512",
)
CAUSAL_LENGTHS = Rule(
    "ring-causal-lengths",
    "a causal step needs some queries and keys, and each request has no keys or at least as many as queries",
    hint='attend to chunks of earlier context with mask_type="no_mask"',
    source=sources.ATB,
)
PREVIOUS_STEP = Rule(
    "ring-previous-step",
    "calc_type_default merges with pre_out, (tokens, heads, 128), and prev_lse, float32 (heads, tokens)",
    hint='pass both results of the step before, or start with calc_type="calc_type_first_ring"',
    source=sources.ATB,
    messages=(
        "of query and prevOut should be the same",
        "headNum of query and prevLse should be the same",
        "nTokens of query and prvLse should be the same",
    ),
)
LARGE_MASK = Rule(
    "mask-larger-than-needed",
    "the kernel reads at most 512 by 512 mask entries per request, and the rest wastes memory",
    "warning",
    hint="build one 512 by 512 mask and reuse it",
    source="inferred: vllm-ascend#1551",
)
UNWRITTEN_ROWS = Rule(
    "rows-never-written",
    "query rows beyond the lengths are left unwritten in the output",
    "warning",
    hint="split the lengths into decodes and prefills by request, and the query by token",
    source="inferred: vllm-ascend#2711",
)


def check_inputs(q_nope: Array, q_rope: Array, k_nope: Array, k_rope: Array, value: Array, mask: Array) -> None:
    require(q_nope.ndim == 3 and q_rope.ndim == 3, common.RANK, stop=True)
    require(k_nope.ndim == 3 and k_rope.ndim == 3 and value.ndim == 3, common.RANK, stop=True)
    require(q_nope.shape[2] == WIDTH, common.HEAD_SIZE)
    require(k_nope.shape[2] == WIDTH, common.HEAD_SIZE)
    require(value.shape[2] == WIDTH, common.HEAD_SIZE)
    require(q_rope.shape[:2] == q_nope.shape[:2] and q_rope.shape[2] == ROPE_WIDTH, ROPE_SHAPE)
    require(k_rope.shape[:2] == k_nope.shape[:2] and k_rope.shape[2] == ROPE_WIDTH, ROPE_SHAPE)
    require(k_nope.shape[:2] == value.shape[:2], common.KEY_VALUE)
    shared.check_dtypes(q_nope, k_nope, value)
    require(q_rope.dtype == q_nope.dtype == k_rope.dtype, common.MIXED_DTYPES)
    require(mask.dtype == q_nope.dtype, atb.ADDITIVE_MASK)


def check_causal(mask: Array, seqlen: Array, query_lengths: list[int], key_lengths: list[int]) -> None:
    require(mask.ndim in (2, 3) and mask.shape[-2:] == TILE, TILE_MASK)
    if mask.shape[-2:] == TILE and mask.numel() > 0:
        mask_values.check_causal(mask)
        if dtype(mask) == "float16":
            mask_values.check_additive(mask)
    require(sum(query_lengths) > 0 and sum(key_lengths) > 0, CAUSAL_LENGTHS)
    if seqlen.ndim == 2:
        requests = list(zip(query_lengths, key_lengths, strict=True))
        require(all(key_length >= query_length for query_length, key_length in requests if key_length), CAUSAL_LENGTHS)


@contract_for(
    "torch_npu.atb.npu_ring_mla",
    aliases=["torch.ops.atb.npu_ring_mla"],
    renamed={"num_heads": "head_num", "num_kv_heads": "kv_head_num", "scale": "qk_scale", "prev_out": "pre_out"},
)
def npu_ring_mla(
    q_nope: Shaped[Array, "..."],
    q_rope: Shaped[Array, "..."],
    k_nope: Shaped[Array, "..."],
    k_rope: Shaped[Array, "..."],
    value: Shaped[Array, "..."],
    mask: Shaped[Array, "..."],
    seqlen: Shaped[Array, "..."],
    head_num: int,
    kv_head_num: int,
    *,
    pre_out: Array | None = None,
    prev_lse: Array | None = None,
    qk_scale: float = 1.0,
    kernel_type: str | None = None,
    mask_type: str | None = None,
    input_layout: str | None = None,
    calc_type: str | None = None,
    output: Array | None = None,
    softmax_lse: Array | None = None,
) -> tuple[Array, Array]:
    require(chip() not in ("310P", "950"), shared.CHIP)
    require(kernel_type in (None, "kernel_type_high_precision"), OPTION)
    require(mask_type in (None, "no_mask", "mask_type_triu"), OPTION)
    require(input_layout in (None, "type_bsnd"), OPTION)
    require(calc_type in (None, "calc_type_first_ring", "calc_type_default"), OPTION)
    check_inputs(q_nope, q_rope, k_nope, k_rope, value, mask)
    kv_heads = kv_head_num or head_num
    shared.check_head_counts(head_num, kv_heads)
    shared.check_heads(q_nope, "TND", head_num)
    shared.check_heads(k_nope, "TND", kv_heads)

    require(on_host(seqlen), atb.HOST_LENGTHS)
    require(dtype(seqlen) in ("int32", "uint32"), atb.INDEX_DTYPE)
    atb.check_lengths_shape(seqlen)
    query_lengths = atb.side_lengths(seqlen, 0)
    key_lengths = atb.side_lengths(seqlen, 1)
    atb.check_packed_rows(q_nope, k_nope, query_lengths, key_lengths)
    query_tokens = sum(query_lengths)
    require(q_nope.shape[0] <= query_tokens, UNWRITTEN_ROWS)

    if mask_type == "mask_type_triu":
        check_causal(mask, seqlen, query_lengths, key_lengths)
    atb.check_mask_batch(mask, seqlen)
    entries_read = seqlen.shape[-1] * 512 * 512
    require(mask.numel() <= entries_read, LARGE_MASK)

    result_shape = (q_nope.shape[0], q_nope.shape[1], WIDTH)
    lse_shape = (q_nope.shape[1], q_nope.shape[0])
    if calc_type == "calc_type_default":
        require(pre_out is not None and prev_lse is not None, PREVIOUS_STEP)
        if pre_out is not None:
            require(pre_out.shape == result_shape and pre_out.dtype == q_nope.dtype, PREVIOUS_STEP)
        if prev_lse is not None:
            require(prev_lse.shape == lse_shape and dtype(prev_lse) == "float32", PREVIOUS_STEP)
    if output is not None:
        atb.check_output(output, result_shape, q_nope)
    if softmax_lse is not None:
        require(softmax_lse.shape == lse_shape and dtype(softmax_lse) == "float32", common.OUTPUT)
    return tensor(result_shape, q_nope.dtype), tensor(lse_shape, "float32")


@reference_for(
    "torch_npu.atb.npu_ring_mla",
    ignored=["head_num", "kv_head_num", "kernel_type", "input_layout"],
    outputs=["output", "softmax_lse"],
    host=["seqlen"],
)
def compute(
    q_nope: Array,
    q_rope: Array,
    k_nope: Array,
    k_rope: Array,
    value: Array,
    mask: Array,
    seqlen: Array,
    pre_out: Array,
    prev_lse: Array,
    qk_scale: float,
    mask_type: str | None,
    calc_type: str | None,
    output: Array | None,
    softmax_lse: Array | None,
) -> tuple[Array, Array]:
    import torch

    key = torch.cat([k_nope, k_rope], 2)
    tile = masks.Tile(mask, "torch_npu.atb.npu_ring_mla") if mask_type == "mask_type_triu" else None

    def request(rows: slice, keys: slice) -> Request:
        scoring = Scoring(qk_scale, top_left=True)
        return Request(rows, key[keys], value[keys], tile.causal(scoring, 0) if tile else scoring)

    out, lse = attend_all(
        torch.cat([q_nope, q_rope], 2), value.shape[2], (request(*side) for side in packed_spans(seqlen))
    )
    if calc_type == "calc_type_default":
        out, lse = merge(pre_out, prev_lse.T, out, lse)
    out, lse = out.to(q_nope.dtype), lse.T.contiguous()
    return out if output is None else output.copy_(out), lse if softmax_lse is None else softmax_lse.copy_(lse)

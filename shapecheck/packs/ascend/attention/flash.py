"""`torch_npu._npu_flash_attention`: packed prefill. `num_heads` comes before `num_kv_heads`."""

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend import sources
from shapecheck.packs.ascend.attention import checks as shared
from shapecheck.packs.ascend.attention import mask_values, masks
from shapecheck.packs.ascend.attention.atb_arithmetic import by_head, own_mask, packed_spans
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import Request, Scoring, attend_all
from shapecheck.vocabulary import Array, chip, contiguous, dtype, each_at_most, on_host

SMALL_MASK = Rule(
    "mask-shorter-than-request",
    "this kernel takes a full mask, which covers the longest request",
    hint="build the mask for the longest request; a compressed tile suits only other kernels",
    source=sources.ATB + "; vllm-ascend#1100",
)


def width_of(array: Array, heads: int) -> int:
    width: int = array.shape[2] if array.ndim == 3 else array.shape[1] // heads
    return width


def check_heads(array: Array, heads: int) -> None:
    if array.ndim == 3:
        shared.check_heads(array, "TND", heads)
    else:
        require(array.shape[1] % heads == 0, shared.HEAD_COUNT, stop=True)


@contract_for(
    "torch_npu._npu_flash_attention",
    aliases=["torch.ops.atb._npu_flash_attention"],
    renamed={"scale": "scale_value", "seq_lens": "seq_len", "num_key_value_heads": "num_kv_heads"},
)
def npu_flash_attention(
    query: Shaped[Array, "..."],
    key: Shaped[Array, "..."],
    value: Shaped[Array, "..."],
    mask: Shaped[Array, "..."],
    seq_len: Int32[Array, "..."],
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Shaped[Array, "..."],
) -> None:
    require(query.ndim in (2, 3), common.RANK, stop=True)
    require(query.ndim == key.ndim == value.ndim, common.RANK, stop=True)
    require(mask.ndim >= 2, common.RANK, stop=True)
    shared.check_dtypes(query, key, value)
    require(mask.dtype == query.dtype, atb.ADDITIVE_MASK)
    kv_heads = num_kv_heads or num_heads
    shared.check_head_counts(num_heads, kv_heads)
    check_heads(query, num_heads)
    check_heads(key, kv_heads)
    require(key.shape[:-1] == value.shape[:-1], common.KEY_VALUE)
    query_width = width_of(query, num_heads)
    key_width = width_of(key, kv_heads)
    require(key_width == query_width, common.HEAD_WIDTH)

    require(on_host(seq_len), atb.HOST_LENGTHS)
    atb.check_lengths_shape(seq_len)
    query_lengths = atb.side_lengths(seq_len, 0)
    key_lengths = atb.side_lengths(seq_len, 1)
    atb.check_packed_rows(query, key, query_lengths, key_lengths)
    # 310P takes a mask in the NZ format, which has four axes.
    if mask.ndim <= 3 and chip() != "310P":
        atb.check_mask_batch(mask, seq_len)
        require(each_at_most(query_lengths, mask.shape[-2]) and each_at_most(key_lengths, mask.shape[-1]), SMALL_MASK)
        if dtype(mask) == "float16":
            mask_values.check_additive(mask)
    else:
        skip("the shape of a mask in the NZ format")

    value_width = width_of(value, kv_heads)
    if query.ndim == 3:
        atb.check_output(out, (query.shape[0], query.shape[1], value_width), query)
    else:
        atb.check_output(out, (query.shape[0], num_heads * value_width), query)
    require(contiguous(out), atb.WRITTEN_STRIDED)
    if chip() == "950":
        skip("the limits of Ascend 950 on head, block and rotary widths")


@reference_for("torch_npu._npu_flash_attention", host=["seq_len"])
def compute(
    query: Array,
    key: Array,
    value: Array,
    mask: Array,
    seq_len: Array,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: Array,
) -> None:
    key, value = (by_head(part, num_kv_heads or num_heads) for part in (key, value))

    def request(at: int, rows: slice, keys: slice) -> Request:
        own, read = own_mask(mask, at), masks.additive_or_flagged
        if masks.is_causal(own, len(query[rows]), len(key[keys]), read):
            return Request(rows, key[keys], value[keys], Scoring(scale_value, right=0))
        return Request(rows, key[keys], value[keys], Scoring(scale_value, bias=masks.whole(own, read)))

    requests = (request(at, *side) for at, side in enumerate(packed_spans(seq_len)))
    out.copy_(attend_all(by_head(query, num_heads), value.shape[2], requests)[0].view(out.shape))

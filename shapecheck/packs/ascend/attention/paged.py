"""`torch_npu._npu_paged_attention` and its workspace query. `num_kv_heads` comes before `num_heads`."""

from jaxtyping import Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend import atb_checks as atb
from shapecheck.packs.ascend import storage
from shapecheck.packs.ascend.attention import checks as shared
from shapecheck.packs.ascend.attention import fused_arithmetic
from shapecheck.packs.ascend.attention.atb_arithmetic import attend_paged
from shapecheck.packs.ascend.gaps import skip
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import Scoring
from shapecheck.vocabulary import Array, chip, contiguous, dtype, each_at_least, lengths, on_host, tensor

DECODE_ROWS = Rule(
    "too-few-decode-rows",
    "each length needs a row of query, and each row of query a row of out",
    "warning",
    hint="pad query and out together, to at least the number of lengths",
    source="inferred: vllm-ascend 0.9.1 captures graphs with more lengths than rows",
)

_RENAMED = {"scale": "scale_value", "block_tables": "block_table", "num_key_value_heads": "num_kv_heads"}


def check_cache(query: Array, key_cache: Array, value_cache: Array, kv_heads: int) -> None:
    require(key_cache.shape[2] == kv_heads and key_cache.shape[3] == query.shape[2], atb.CACHE_SHAPE, stop=True)
    require(key_cache.shape[:3] == value_cache.shape[:3], common.KEY_VALUE)
    if chip() != "950":
        widest_head = max(key_cache.shape[3], value_cache.shape[3])
        require(widest_head <= 576, common.HEAD_SIZE)
        if widest_head > 256:
            require(key_cache.shape[1] <= 128, common.BLOCK_SIZE)
    else:
        skip("the limits of Ascend 950 on head, block and rotary widths")


def check_310p_cache(query: Array, key_cache: Array, value_cache: Array, kv_heads: int) -> None:
    require(key_cache.shape[3] == 16, atb.CACHE_SHAPE, stop=True)
    require(key_cache.shape[1] * 16 == kv_heads * query.shape[2], atb.CACHE_SHAPE, stop=True)
    require(key_cache.shape == value_cache.shape, common.KEY_VALUE)
    require(dtype(query) == "float16", shared.CHIP)
    require(query.shape[2] <= 256, common.HEAD_SIZE)
    require(query.shape[2] * key_cache.shape[2] <= 16384, common.BLOCK_SIZE)
    storage.check_nz(key_cache)
    storage.check_nz(value_cache)


def check_call(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    kv_heads: int,
    heads: int,
    block_table: Array,
    context_lens: Array,
    out: Array,
) -> None:
    require(query.ndim == 3 and out.ndim == 3, common.RANK, stop=True)
    require(key_cache.ndim == 4 and value_cache.ndim == 4, common.RANK, stop=True)
    shared.check_dtypes(query, key_cache, value_cache)
    shared.check_head_counts(heads, kv_heads)
    shared.check_heads(query, "TND", heads)

    width = query.shape[2]
    # With no chip named, the cache's shape tells. Heads 16 wide can fit both forms.
    fits_310p = chip() is None and key_cache.shape[3] == 16 and key_cache.shape[1] * 16 == kv_heads * width
    on_310p = chip() == "310P" or (fits_310p and key_cache.shape[2:] != (kv_heads, width))
    if on_310p:
        check_310p_cache(query, key_cache, value_cache, kv_heads)
    else:
        check_cache(query, key_cache, value_cache, kv_heads)
        if not fits_310p:
            require(on_host(context_lens), atb.HOST_LENGTHS)

    require(block_table.shape[0] >= len(context_lens), common.TABLE_ROWS)
    require(each_at_least(lengths(context_lens), 0), common.NEGATIVE_LENGTH)
    block_size = key_cache.shape[2] if on_310p else key_cache.shape[1]
    common.check_blocks(block_table, lengths(context_lens), block_size, key_cache.shape[0])

    value_width = width if on_310p else value_cache.shape[3]
    result_shape = (out.shape[0], query.shape[1], value_width)
    atb.check_output(out, result_shape, query)
    require(contiguous(out), atb.WRITTEN_STRIDED)
    require(len(context_lens) <= query.shape[0] == out.shape[0], DECODE_ROWS)


@contract_for("torch_npu._npu_paged_attention", aliases=["torch.ops.atb._npu_paged_attention"], renamed=_RENAMED)
def npu_paged_attention(
    query: Shaped[Array, "..."],
    key_cache: Shaped[Array, "..."],
    value_cache: Shaped[Array, "..."],
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Int32[Array, "rows columns"],
    context_lens: Int32[Array, "requests"],
    out: Shaped[Array, "..."],
    *,
    workspace: Array | None = None,
) -> None:
    kv_heads = num_kv_heads or num_heads
    check_call(query, key_cache, value_cache, kv_heads, num_heads, block_table, context_lens, out)
    if workspace is not None:
        skip("the size of the workspace")


@contract_for(
    "torch_npu._npu_paged_attention_get_workspace",
    aliases=["torch.ops.atb._npu_paged_attention_get_workspace"],
    renamed=_RENAMED,
)
def npu_paged_attention_get_workspace(
    query: Shaped[Array, "..."],
    key_cache: Shaped[Array, "..."],
    value_cache: Shaped[Array, "..."],
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Int32[Array, "rows columns"],
    context_lens: Int32[Array, "requests"],
    out: Shaped[Array, "..."],
) -> Array:
    kv_heads = num_kv_heads or num_heads
    check_call(query, key_cache, value_cache, kv_heads, num_heads, block_table, context_lens, out)
    return tensor((shared.UNDESCRIBED,), "uint8")


@reference_for(
    "torch_npu._npu_paged_attention", ignored=["workspace", "num_heads"], host=["context_lens"], updatable=True
)
def compute(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    num_kv_heads: int,
    scale_value: float,
    block_table: Array,
    context_lens: Array,
    out: Array,
) -> None:
    rows, kv_heads = [1] * min(len(query), len(context_lens)), num_kv_heads or query.shape[1]
    # A capture may pass any length, to size the workspace. A rule refuses that in any other call.
    room = block_table.shape[1] * key_cache.shape[1] if key_cache.shape[2] == kv_heads else None
    context_lens = context_lens.clamp(0, room)
    attend_paged(
        query, (key_cache, value_cache), kv_heads, block_table, rows, context_lens, out, lambda *_: Scoring(scale_value)
    )


reference_for("torch_npu._npu_paged_attention_get_workspace", sizes_only=True)(fused_arithmetic.workspace)

"""The lightning indexers. Each token gets the places of its best keys within its request, best first, and then -1."""

import math

from jaxtyping import Float, Int32, Shaped

from shapecheck import Rule, contract_for, require
from shapecheck.extend import reference_for
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.ascend.sparse import arithmetic, checks
from shapecheck.packs.common import rules as common
from shapecheck.packs.common.attention import unwritten
from shapecheck.vocabulary import Array, chip, dtype, not_covered, on_device, tensor, unknown

PLAIN, OWN = "torch_npu.npu_lightning_indexer", "torch.ops._C_ascend.npu_lightning_indexer"
QUANTISED = "torch_npu.npu_quant_lightning_indexer"
OWN_QUANTISED = "torch.ops._C_ascend.npu_lightning_indexer_quant"

COUNT = Rule(
    "indexer-count",
    "an indexer picks 1 to 2,048 keys, or if it is not quantised a multiple of 1,024 up to 8,192",
    hint="pass the model's index_topk as sparse_count",
    source=checks.INDEXER,
    messages=("input attr sparse_count must > 0 and <=",),
)
PER_HEAD = Rule(
    "indexer-factor-shape",
    "weights and scales have one entry for each head of each token",
    hint="give them the shape of the query, or of the cache, without its last axis",
    source=checks.INDEXER,
    messages=("input query, weights and sparse_indices dim 0 are", "the dim num of weights's shape should be"),
)
DTYPES = Rule(
    "indexer-quant-dtype",
    "int8 goes with float16 weights and scales; float8 needs Ascend 950, and those or bfloat16 and float32",
    hint="cast the weights and both scales to float16",
    source=checks.INDEXER,
    messages=(
        "The data types of the input query and key must be int8",
        "The data types of the input weights must be float16",
        "query_dequant_scale and key_dequant_scale must be float16",
    ),
)


def check_heads(query: Array, key: Array, weights: Array) -> None:
    require(on_device(weights), ON_NPU)
    require(query.dtype == key.dtype, common.MIXED_DTYPES)
    require(query.shape[2] == 128, common.HEAD_SIZE)
    require(key.shape[3] == query.shape[2], common.HEAD_WIDTH)
    require(weights.shape == query.shape[:2], PER_HEAD)
    require(query.shape[1] <= 64, checks.HEADS)
    if chip() == "950":
        require(query.shape[1] in (8, 16, 24, 32, 64), checks.HEADS)


def check_quantised(query: Array, key: Array, weights: Array, query_scale: Array, key_scale: Array) -> None:
    check_heads(query, key, weights)
    require(on_device(query_scale, key_scale), ON_NPU)
    require(query_scale.shape == query.shape[:2], PER_HEAD)
    require(key_scale.shape == key.shape[:3], PER_HEAD)
    require(query_scale.dtype == key_scale.dtype, common.MIXED_DTYPES)
    if dtype(query) == "int8" or dtype(weights) != "bfloat16":
        require(dtype(weights) == "float16" and dtype(query_scale) == "float16", DTYPES)
    else:
        require(dtype(query_scale) == "float32", DTYPES)


# vllm-ascend's own operator gave the indices alone in its older releases.
@contract_for(OWN, returns=(tensor((unknown("tokens"), 1, unknown("count")), "int32"), unknown("the values")))
@contract_for(PLAIN, aliases=["torch.ops.npu.npu_lightning_indexer"])
def npu_lightning_indexer(
    query: Float[Array, "..."],
    key: Float[Array, "..."],
    weights: Float[Array, "..."],
    *,
    actual_seq_lengths_query: Int32[Array, "_"] | None = None,
    actual_seq_lengths_key: Int32[Array, "_"] | None = None,
    block_table: Int32[Array, "_ _"] | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = checks.UNBOUNDED,
    next_tokens: int = checks.UNBOUNDED,
    return_value: bool = False,
) -> tuple[Array, Array]:
    require(0 < sparse_count <= 8192, COUNT, stop=True)
    require(sparse_count <= 2048 or sparse_count % 1024 == 0, COUNT)
    require(dtype(query) in common.HALF, common.INPUT_DTYPE)
    if dtype(weights) != "float32" or chip() == "950":
        require(weights.dtype == query.dtype, common.MIXED_DTYPES)
    checks.check_options(layout_query, layout_key, sparse_mode, pre_tokens, next_tokens)
    checks.check_batch(query, key, actual_seq_lengths_query, actual_seq_lengths_key, block_table)
    check_heads(query, key, weights)
    shape = (query.shape[0], 1, sparse_count)
    return tensor(shape, "int32"), tensor(shape if return_value else (0,), query.dtype)


@contract_for(QUANTISED, aliases=["torch.ops.npu.npu_quant_lightning_indexer"])
def npu_quant_lightning_indexer(
    query: Shaped[Array, "..."],
    key: Shaped[Array, "..."],
    weights: Float[Array, "..."],
    query_dequant_scale: Float[Array, "..."],
    key_dequant_scale: Float[Array, "..."],
    query_quant_mode: int,
    key_quant_mode: int,
    *,
    actual_seq_lengths_query: Int32[Array, "_"] | None = None,
    actual_seq_lengths_key: Int32[Array, "_"] | None = None,
    block_table: Int32[Array, "_ _"] | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = checks.UNBOUNDED,
    next_tokens: int = checks.UNBOUNDED,
    query_dtype: int | None = None,
    key_dtype: int | None = None,
) -> Array:
    require(0 < sparse_count <= 2048, COUNT, stop=True)
    require(query_quant_mode == 0 and key_quant_mode == 0, checks.OPTION)
    checks.check_options(layout_query, layout_key, sparse_mode, pre_tokens, next_tokens)
    checks.check_batch(query, key, actual_seq_lengths_query, actual_seq_lengths_key, block_table)
    if query_dtype is not None or key_dtype is not None:
        not_covered("dtypes that torch lacks")
    require(dtype(query) in ("int8", "float8_e4m3fn"), DTYPES)
    if chip() in ("A2", "A3"):
        require(dtype(query) != "float8_e4m3fn", DTYPES)
    check_quantised(query, key, weights, query_dequant_scale, key_dequant_scale)
    return tensor((query.shape[0], 1, sparse_count), "int32")


@contract_for(OWN_QUANTISED)
def npu_lightning_indexer_quant(
    query: Shaped[Array, "..."],
    key: Shaped[Array, "..."],
    weights: Float[Array, "..."],
    query_dequant_scale: Float[Array, "..."],
    key_dequant_scale: Float[Array, "..."],
    *,
    actual_seq_lengths_query: Int32[Array, "_"] | None = None,
    actual_seq_lengths_key: Int32[Array, "_"] | None = None,
    block_table: Int32[Array, "_ _"] | None = None,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
) -> Array:
    require(0 < sparse_count <= 2048, COUNT, stop=True)
    require(query_quant_mode == 0 and key_quant_mode == 0, checks.OPTION)
    require(dtype(query) == "int8", DTYPES)
    checks.check_options(layout_query, layout_key, sparse_mode, checks.UNBOUNDED, checks.UNBOUNDED)
    checks.check_batch(query, key, actual_seq_lengths_query, actual_seq_lengths_key, block_table)
    check_quantised(query, key, weights, query_dequant_scale, key_dequant_scale)
    return tensor((query.shape[0], 1, sparse_count), "int32")


@reference_for(QUANTISED, ignored=["query_quant_mode", "key_quant_mode"])
@reference_for(OWN_QUANTISED)
def pick(
    query: Array,
    key: Array,
    weights: Array,
    query_dequant_scale: Array | None,
    key_dequant_scale: Array | None,
    actual_seq_lengths_query: Array,
    actual_seq_lengths_key: Array,
    block_table: Array,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
) -> Array:
    import torch

    requests = arithmetic.requests((layout_query, layout_key), actual_seq_lengths_query, actual_seq_lengths_key)
    weights = weights.float() if query_dequant_scale is None else weights.float() * query_dequant_scale
    out = unwritten(query, len(query), 1, sparse_count, dtype=torch.int32)
    for table_row, (rows, count) in zip(block_table, requests, strict=True):
        out[rows] = -1
        if not count:
            continue
        keys = arithmetic.cached(key, table_row, count).float()
        scales = 1 if key_dequant_scale is None else arithmetic.cached(key_dequant_scale, table_row, count).T
        for some, visible in arithmetic.pieces(rows, count, query.shape[1], sparse_mode):
            scores = (weights[some, None] @ (query[some].float() @ keys.T).relu_())[:, 0] * scales
            scores.masked_fill_(torch.arange(count) >= visible, -math.inf)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, :sparse_count]
            out[some, 0, : best.shape[1]] = best.masked_fill(best >= visible, -1)
    return out


@reference_for(OWN)
@reference_for(PLAIN)
def compute(
    query: Array,
    key: Array,
    weights: Array,
    actual_seq_lengths_query: Array,
    actual_seq_lengths_key: Array,
    block_table: Array,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
) -> tuple[Array, Array]:
    batch = (actual_seq_lengths_query, actual_seq_lengths_key, block_table, layout_query, layout_key)
    return pick(query, key, weights, None, None, *batch, sparse_count, sparse_mode), query.new_empty(0)

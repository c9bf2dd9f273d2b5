"""torch's `flex_attention`."""

from dataclasses import replace
from typing import Any

from shapecheck import Rule, contract_for, require
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, itemsize, not_covered, on_host, tensor, version_in

_SOURCE = "source: torch 2.13, torch/nn/attention/flex_attention.py"
_ONE_BLOCK = 1 << 30  # The block size of the mask that hides nothing, which fits any lengths.

HEADS = Rule(
    "heads-need-gqa",
    "query and key have the same number of heads, unless enable_gqa is set",
    hint="pass enable_gqa=True, and check that the heads are on the axis that this function expects",
    source=_SOURCE + " and varlen.py",
    messages=("Expect query and key/value to have the same number of heads",),
)
BATCH = Rule(
    "flex-batch-mismatch",
    "key has the batch size of query, or a batch of 1 together with a block mask for the query's batch",
    hint="expand key and value, or build the block mask with B set to the query's batch size",
    source=_SOURCE,
    messages=("Expect query and key/value to have the same batch size", "Bq and Bkv must broadcastable"),
)
MASK_LENGTHS = Rule(
    "flex-mask-lengths",
    "a block mask serves only the query and key lengths that it was built for",
    hint="build the block mask again for these lengths",
    source=_SOURCE,
    messages=("block_mask was created for block_mask.shape",),
)
MASK_BATCH = Rule(
    "flex-mask-batch",
    "a block mask has 1 or the query's size for batch and heads; otherwise the compiled kernel takes the wrong blocks",
    "warning",
    hint="build the block mask with the query's B and H, or with None where mask_mod ignores that index",
    source="inferred: torch 2.13, the templates in torch/_inductor/kernel/flex; nothing checks it",
)
NARROW = Rule(
    "flex-head-too-narrow",
    "the compiled GPU kernel needs heads at least 16 wide",
    "warning",
    hint="pad the heads to 16",
    source="source: torch 2.13, torch/_inductor/kernel/flex/flex_attention.py",
    messages=("embedding dimension of the query, key, and value must be at least 16",),
)
RETURNS = Rule(
    "flex-lse-and-aux",
    "return_lse and return_aux exclude each other",
    hint="pass return_aux=AuxRequest(lse=True) alone",
    source=_SOURCE,
    messages=("Cannot specify both return_lse and return_aux",),
)
RANK = replace(common.RANK, messages=("query, key, and value must be 4D tensors",))
HEAD_WIDTH = replace(common.HEAD_WIDTH, messages=("Expect query and key/value to have the same embedding dimension",))
HEAD_GROUPS = replace(common.HEAD_GROUPS, messages=("Expect number of query heads to be a multiple of kv heads",))


def check_heads(query_heads: int, key_heads: int, enable_gqa: bool) -> None:
    if enable_gqa:
        require(query_heads % key_heads == 0, HEAD_GROUPS)
    else:
        require(query_heads == key_heads, HEADS)


def check_mask(block_mask: Any, query: Array, key: Array) -> None:
    built_for = block_mask.shape
    if not version_in("torch", "<2.6"):
        fits_all = built_for[-2] == 1 and built_for[-1] == 1 and block_mask.BLOCK_SIZE[0] == _ONE_BLOCK
        require(built_for[-2] == query.shape[2] or fits_all, MASK_LENGTHS)
        require(built_for[-1] == key.shape[2] or fits_all, MASK_LENGTHS)
    if len(built_for) == 4:
        require(built_for[0] == 1 or built_for[0] == query.shape[0], MASK_BATCH)
        require(built_for[1] == 1 or built_for[1] == query.shape[1], MASK_BATCH)


@contract_for("torch.nn.attention.flex_attention.flex_attention")
def flex_attention(
    query: Array,
    key: Array,
    value: Array,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    if version_in("torch", "<2.10") and getattr(query, "is_nested", False):
        not_covered("a nested tensor has no one shape")
    require(query.ndim == 4 and key.ndim == 4 and value.ndim == 4, RANK, stop=True)
    require(query.shape[-1] == key.shape[-1], HEAD_WIDTH)
    require(key.shape[2] == value.shape[2], common.KEY_VALUE)
    require(key.shape[0] == value.shape[0] or value.shape[0] == 1, common.KEY_VALUE)
    require(key.shape[1] == value.shape[1] or (value.shape[1] == 1 and not enable_gqa), common.KEY_VALUE)
    check_heads(query.shape[1], key.shape[1], enable_gqa)
    require(not return_lse or return_aux is None, RETURNS)
    require((query.shape[-1] >= 16 and value.shape[-1] >= 16) or on_host(query), NARROW)
    if block_mask is None:
        require(query.shape[0] == key.shape[0], BATCH)
    else:
        require(query.shape[0] == key.shape[0] or (key.shape[0] == 1 and block_mask.shape[0] == query.shape[0]), BATCH)
        check_mask(block_mask, query, key)
    if query.dtype != key.dtype or query.dtype != value.dtype:
        not_covered("whether dtypes may differ depends on autocast, the release and the backend")
    if score_mod is not None or block_mask is not None:
        not_covered("what score_mod and mask_mod read has no contract")
    if kernel_options or return_aux is not None:
        not_covered("kernel_options and return_aux have no contract")
    result = tensor((*query.shape[:3], value.shape[-1]), query.dtype)
    return (result, tensor(query.shape[:3], "float64" if itemsize(query) == 8 else "float32")) if return_lse else result

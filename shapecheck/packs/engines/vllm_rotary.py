"""How vLLM builds and calls a rotary embedding."""

from collections.abc import Mapping
from typing import Any

from shapecheck import Rule, require
from shapecheck.extend import Convention, Inputs

SHORT_TABLE = Rule(
    "rotary-table-too-short",
    "positions run up to max_position_embeddings times scaling_factor, and each needs a row",
    hint="multiply the table's length by the scaling factor",
    source="source: vLLM's scaled rotary embeddings; vllm-ascend#1266",
)
LONG_TABLE = Rule(
    "rotary-table-too-long",
    "no position lies beyond max_position_embeddings times scaling_factor, so further rows only take memory",
    hint="a length that is already scaled must not be multiplied by the scaling factor again",
    source="out of memory: vllm-ascend#1551",
)
SCALED = ["DeepseekScalingRotaryEmbedding", "YaRNScalingRotaryEmbedding"]


def layer(given: Inputs) -> dict[str, Any]:
    """Some models rotate only a part of each head."""
    head_size, rotary_dim = given.size("head_size", 128), given.size("rotary_dim", 128, 64)
    given.at_most(rotary_dim, head_size)
    return {
        "head_size": head_size,
        "rotary_dim": rotary_dim,
        "is_neox_style": given.either("is_neox_style", True, False),
    }


def rotation(given: Inputs) -> Mapping[str, Any]:
    """Query and key come with their heads together or apart, and positions with one axis or two."""
    attributes, tokens = layer(given), given.count("num_tokens", low=1, typical=2048, example=5)
    dtype = given.dtype("the table's dtype")
    table = given.array((given.amount("the rows of the table", 1), attributes["rotary_dim"]), dtype, True)
    tensors = {name: given.rows(name, tokens) for name in ("query", "key")}
    return {"self": attributes | {"cos_sin_cache": table}, **tensors}


def scaled(given: Inputs) -> Mapping[str, Any]:
    longest, factor = given.size("max_position_embeddings", 4096), given.size("scaling_factor", 40)
    attributes = layer(given) | {"max_position_embeddings": longest, "scaling_factor": factor}
    return {"self": attributes, **attributes}


def covers_positions(result: None, self: Any, max_position_embeddings: int, scaling_factor: int) -> None:
    rows = self.cos_sin_cache.shape[0]
    require(rows >= max_position_embeddings * scaling_factor, SHORT_TABLE)


def regrowth(given: Inputs) -> Mapping[str, Any]:
    """A caller may pass the length that it needs, which the scaled context bounds."""
    made = scaled(given)
    needed, context = (
        given.count("max_seq_len", 1, 2**17, 32768),
        made["max_position_embeddings"] * made["scaling_factor"],
    )
    given.at_most(needed, context)
    given.after("__init__", made)
    return {"self": made["self"], "max_seq_len": needed, "context": context}


def stays_within_context(result: Any, self: Any, context: int) -> None:
    """Doubling the table is a way to grow it."""
    rows = self.cos_sin_cache.shape[0]
    require(rows <= 2 * context, LONG_TABLE)


for _method in ("forward_oot", "forward_cuda"):
    Convention(_method, ["RotaryEmbedding"], rotation, ["positions", "query", "key"])
Convention("__init__", SCALED, scaled, postcondition=covers_positions)
Convention("forward", SCALED, regrowth, postcondition=stays_within_context)

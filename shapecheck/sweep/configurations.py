"""Chooses combinations of an engine's features, and the limits of each."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Sequence

from shapecheck.sweep.engines import Limits

Features = tuple[str, ...]

LOOKUPS = ("ngram", "ngram-gpu")
DRAFT_MODELS = ("eagle", "eagle3", "mtp", "draft-model", "dflash", "dspark", "medusa")
DRAFTERS = (*LOOKUPS, *DRAFT_MODELS)
ADAPTER_RANKS = {"lora": 16, "lora128": 128}
WINDOW = 24
CASCADE_PREFIX, CASCADE_REQUESTS = 256, 9  # Below these vLLM does not cascade.
LONG = 1100  # Engines and kernels change their ways above 512 and 1,024 tokens in a step.
OF_WEIGHTS = re.compile(r"w\da\d|mxfp|lora|flatquant|nz")
_COSTLY = re.compile(r"[tpd]p\d|qwen|moe|mla|sparse|hybrid.*|sinks")
# float16 allows a closer comparison, but some kernels do not take it.
_NEEDS_BFLOAT16 = re.compile(r"bf16|fp8|c8|w\da\d|mxfp|flatquant|mla|sparse|hybrid|sinks|compressed")


def traits_of(features: Features, known: Collection[str]) -> set[str]:
    """What a fault may depend on: the features, the lack of any other that is `known`, and a drafter of any kind."""
    has_model = not set(DRAFT_MODELS).isdisjoint(features)
    return {*features, *["a draft model"] * has_model, *(f"no {name}" for name in known if name not in features)}


def pairwise(factors: Sequence[Sequence[str]], allows: Callable[[Collection[str]], bool]) -> list[Features]:
    """Few allowed combinations, the plainest first, in which any two choices that can meet do so.

    A choice may be several features, with `+` between.
    """

    def features(levels: Sequence[str]) -> Features:
        return tuple(name for level in levels for name in level.split("+") if name)

    every = [levels for levels in itertools.product(*factors) if allows(features(levels))]
    every.sort(key=lambda levels: sum(level != factor[0] for level, factor in zip(levels, factors, strict=True)))
    pairs = {levels: frozenset(itertools.combinations_with_replacement(enumerate(levels), 2)) for levels in every}
    chosen, left = every[:1], frozenset().union(*pairs.values())
    while left and (left := left - pairs[chosen[-1]]):
        chosen.append(max(every, key=lambda levels: len(pairs[levels] & left)))
    return list(map(features, chosen))


def _number(prefix: str, features: Collection[str], default: int) -> int:
    return next((int(found[1]) for name in features if (found := re.fullmatch(rf"{prefix}(\d+)", name))), default)


def dtype_of(features: Collection[str]) -> str:
    return "bfloat16" if "fp16" not in features and any(map(_NEEDS_BFLOAT16.match, features)) else "float16"


def limits_of(features: Collection[str], block: int) -> Limits:
    block, context = _number("block", features, block), 1 + ("dcp" in features)
    span = block * context
    # Where a step may take a whole request, the engine's start is quicker with a short one. That ends within a block.
    length = max(2 * span, 128) if "chunked" in features else max(span + 32, 120)
    if "chunked" in features and {"prefix", "preempt"}.isdisjoint(features) and any(map(_COSTLY.fullmatch, features)):
        length = max(span + 4, 128)  # One request then passes a block's edge and the maximum length.
    length = 2 * CASCADE_PREFIX if "cascade" in features else LONG if "long" in features else length
    requests = CASCADE_REQUESTS + 1 if "cascade" in features else 4
    drafts = _number("drafts", features, 3) * any(name in features for name in DRAFTERS)
    # Linear attention keeps a state for each draft, and two more as it passes a block's edge.
    for_one = math.ceil(length / span) + 2 * (drafts + 2) * any(name.startswith("hybrid") for name in features)
    for_one *= 32 if "compressed" in features else 1  # Its many caches share one pool, and some have small blocks.
    captures = (4, 8, 16) if "cascade" in features else tuple((drafts + 1) * size for size in (1, 2, 4))
    return Limits(
        block=block,
        # One block is never used. A tight cache has room for the longest request, but not for a batch of long ones.
        blocks=1 + (max(for_one + 1, requests) if "preempt" in features else for_one * (requests + 1)),
        requests=requests,
        # A tight budget is one short of a full batch of decodes with their drafts.
        budget=requests * (drafts + 1) - 1 if "tight" in features else 48 if "chunked" in features else length,
        length=length,
        captures=(3 * (drafts + 1),) if "odd-size" in features else captures if captures[0] > 1 else (2, 4, 8),
        drafts=drafts,
        dtype=dtype_of(features),
        tensor=_number("tp", features, 1),
        pipeline=_number("pp", features, 1),
        data=_number("dp", features, 1),
        context=context,
    )

"""Rules on what a mask holds. Each reads a few entries in one step, so its cost does not grow with the mask."""

from shapecheck import Rule, require
from shapecheck.packs.ascend import sources
from shapecheck.vocabulary import Array

# Both ends of the diagonal and the corner below it, then the entries beside those ends and the corner above.
CORNERS = (..., (0, -1, -1, 0, -2, 0), (0, -1, 0, 1, -1, -1))
_HIDDEN = [False, False, False, True, True, True]

PATTERN = Rule(
    "mask-not-causal",
    "a compressed mask is zero on and below the diagonal and nowhere above it; six entries at its corners are read",
    "warning",
    hint="build it with triu(diagonal=1), and give a sliding window through the kernel's own arguments",
    source=sources.DOC + "; ATB's kernels pass over the parts of the tile that they take to be zero",
)
SIGN = Rule(
    "mask-mark-positive",
    "this mask is added to the scores, so a positive mark hides nothing; the last entry of its first row is read",
    "warning",
    hint="mark hidden keys with -inf or -10000; only the prefill kernels take 1, and only in bfloat16",
    source="inferred: ATB's kernels add such a mask, and vllm-ascend builds it with -inf or -10000",
)


def wrong_entries(corners: Array) -> int:
    marks = corners.reshape(-1, len(_HIDDEN))[0].tolist()
    return sum([bool(mark) != is_hidden for mark, is_hidden in zip(marks, _HIDDEN, strict=True)])


def check_causal(mask: Array) -> None:
    require(wrong_entries(mask[CORNERS]) == 0, PATTERN)


def check_additive(mask: Array) -> None:
    if mask.numel() > 0:
        require(float(mask[..., 0, -1].max()) <= 0, SIGN)

"""`_npu_rotary_embedding` copies the first table of the process, and ignores those of later calls."""

import math

from shapecheck import Rule, require
from shapecheck.packs.ascend import sources
from shapecheck.vocabulary import Array, each_at_most

_POSITIONS = (1, 64, 1024, 16384, 131072)
_ROUNDING = 0.01  # A table may be cast to bfloat16 between calls.

REPLACED = Rule(
    "rotary-table-replaced",
    "the kernel keeps the first cos_sin_cache of the process and ignores later ones; up to five rows are compared",
    "warning",
    hint="build one table for the longest context; for a second base or width, use npu_apply_rotary_pos_emb",
    source=sources.WRAPPERS + ", InitializeCosSinCache",
)

_kept: dict[str, tuple[int, list[list[float]]]] = {}


def forget() -> None:
    _kept.clear()


def sampled_rows(table: Array) -> Array:
    """A case file's tensor has no address. It is from another process, and asking skips the rule."""
    rows = table[[at for at in _POSITIONS if at < len(table)]].tolist()
    return rows if rows and table.data_ptr() else []


def rows_that_differ(rows: list[list[float]], first_rows: list[list[float]]) -> int:
    pairs = zip(rows, first_rows, strict=False)
    return sum([len(row) != len(kept) or math.dist(row, kept) > _ROUNDING * len(row) ** 0.5 for row, kept in pairs])


def check_table(table: Array, positions: list[int]) -> None:
    rows = sampled_rows(table)
    first_length, first_rows = _kept.setdefault("first", (len(table), list(rows)))
    rows_unlike_first_table = rows_that_differ(rows, first_rows)
    require(rows_unlike_first_table == 0, REPLACED)
    if first_length < len(table):
        require(each_at_most(positions, first_length - 1), REPLACED)

"""Puts first the configurations that are likeliest to show what a change has broken."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from shapecheck.sweep.results import Lines

_START_SECONDS = 10


class Run(NamedTuple):
    """What a configuration reached in an earlier sweep, and how long that took."""

    lines: Lines
    seconds: float


def likeliest_first(runs: Sequence[Run], near: Mapping[str, Collection[int]]) -> list[int]:
    """Each adds most to the lines reached so far, for its time. A line counts half as much each time it is reached.

    `near` has the lines of the changed functions. They count as much in all as the rest of their files, and as the
    other files, whose lines tell what else a configuration does that the change may bear on.
    """
    reached_by = defaultdict[tuple[str, int], int](int)
    for at, run in enumerate(runs):
        for name, lines in run.lines.items():
            for line in lines:
                reached_by[name, line] |= 1 << at
    # Lines that the same runs reach go together. Those that all reach tell nothing.
    kinds = {(who, name in near, line in near.get(name, ())) for (name, line), who in reached_by.items()}
    kinds = {kind for kind in kinds if kind[0].bit_count() < len(runs)}
    sizes = Counter(kind[1:] for kind in kinds)
    worth = {kind: 1 / sizes[kind[1:]] for kind in sorted(kinds)}
    left = {at: [kind for kind in worth if kind[0] >> at & 1] for at in range(len(runs))}

    def merit(at: int) -> tuple[float, float]:
        return sum(map(worth.__getitem__, left[at])) / (_START_SECONDS + runs[at].seconds), -runs[at].seconds

    order = []
    while left:
        order.append(best := max(left, key=merit))
        worth |= {kind: worth[kind] / 2 for kind in left.pop(best)}
    return order

"""Counts a gap in a contract as skipped. Unlike `not_covered` it goes on, so the result is still described."""

from shapecheck import Rule, require
from shapecheck.vocabulary import unknown

UNCHECKED = Rule(
    "argument-not-checked",
    "an argument or mode of this call has no rules yet; this is only ever skipped, never broken",
    "warning",
    hint="compare that argument with the kernel's manual",
    source="inferred: the kernel may have limits that the contract does not know",
)


def skip(what: str) -> None:
    require(unknown(what), UNCHECKED)

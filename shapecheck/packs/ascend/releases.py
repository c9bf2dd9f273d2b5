"""Limits that later releases of CANN lift. CANN is no Python package, so only the `versions` setting names it."""

from shapecheck.vocabulary import version_in


def may_be_cann_9_1() -> bool:
    """Whether CANN is not named, and torch_npu is of a release that is used with 9.1."""
    return version_in("torch-npu", ">=2.10") and not version_in("cann", ">=0")

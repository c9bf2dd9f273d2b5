"""Help for tests. Importing this loads neither torch nor Hypothesis."""

import importlib
from typing import TYPE_CHECKING, Any

from shapecheck.testing.batch import BATCHES, Batch
from shapecheck.testing.saved import case_arguments

if TYPE_CHECKING:
    from shapecheck.testing.admitted import arguments_for
    from shapecheck.testing.strategies import batches, bucket_settings

__all__ = ["BATCHES", "Batch", "arguments_for", "batches", "bucket_settings", "case_arguments"]

_STRATEGIES = {"arguments_for": "admitted", "batches": "strategies", "bucket_settings": "strategies"}


def __getattr__(name: str) -> Any:
    if name not in _STRATEGIES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_STRATEGIES[name]}"), name)

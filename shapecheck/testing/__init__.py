"""Help for tests. Importing this loads neither torch nor Hypothesis."""

from shapecheck.testing.saved import case_arguments

__all__ = ["case_arguments"]

"""Builds calls in the form of case files, and judges them."""

from pathlib import Path

from shapecheck.cases.files import parse_case
from shapecheck.cases.replay import Replay, judge_calls


def t(*shape, dtype="bfloat16", **more):
    return {"tensor": list(shape), "dtype": dtype, **more}


def ints(values, dtype="int32", **more):
    shape = [len(values), len(values[0])] if values and isinstance(values[0], list) else [len(values)]
    return t(*shape, dtype=dtype, values=values, **more)


def call(op, kwargs, **more):
    return {"op": op, "kwargs": kwargs, **more}


def judge(*calls, **settings):
    outcome = Replay(Path("case"))
    judge_calls(parse_case({"format": 1, "calls": list(calls), "settings": settings}), outcome)
    return outcome


def found(*calls, **settings):
    """The names of the broken rules; a warning's ends in a question mark."""
    findings = judge(*calls, **settings).findings
    return " ".join(sorted({finding.rule + "?" * (finding.level == "warning") for finding in findings}))

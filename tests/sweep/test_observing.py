"""Where an exception is placed."""

import runpy
from types import SimpleNamespace

import pytest
import torch

from shapecheck.packs.engines.vllm import ascend
from shapecheck.sweep.observing import Observer

ENGINE = """\
def start(step):
    try:
        step()
    except Exception as error:
        raise RuntimeError(f"it did not start: {error}")

def first():
    return {}["a"]

def second():
    return [][1]
"""


def test_errors_that_an_engine_quotes_keep_their_own_causes(project):
    engine = runpy.run_path(str(project.write("toy/engine.py", ENGINE)))
    found = []
    for name in ("first", "second"):
        with pytest.raises(RuntimeError) as caught:
            engine["start"](engine[name])
        (observer := Observer({"toy": project.path})).raised(caught.value)
        found += [(failure.kind, failure.place.function) for failure in observer.outcome.failures]
    assert found == [("KeyError", "first"), ("IndexError", "second")]


def test_torchs_refusal_is_the_engines_fault_behind_a_packs_wrapper(project):
    engine = runpy.run_path(str(project.write("toy/engine.py", "def step(bmm, x):\n    return bmm(x, x)\n")))
    changed = {}
    ascend._widen_dtypes(torch, SimpleNamespace(attribute=lambda owner, name, value: changed.update({name: value})))
    with pytest.raises(RuntimeError) as caught:
        engine["step"](changed["bmm"], torch.ones(1, 2, 3))
    (observer := Observer({"toy": project.path})).raised(caught.value)
    assert observer.outcome.verdict == "fail"

"""A decorated function keeps its types. pyright needs Node.js, so it is tried only where it is on the PATH."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT

USAGE = """\
from dataclasses import dataclass
from typing import assert_type

from shapecheck import contract, contract_for


@contract
def bare(n: int) -> str:
    return str(n)


@contract("n > 0", ensures=["result"], memory_budget="1GiB")
async def called(n: int, *, flag: bool = False) -> list[int]:
    return [n]


@contract_for("kernels.launch")
def launch(n: int) -> int:
    return n


@contract("n > 0")
@dataclass
class Record:
    n: int

    @contract("m > 0")
    def method(self, m: int) -> bytes:
        return bytes(m)

    @property
    @contract
    def half(self) -> float:
        return self.n / 2


async def main() -> None:
    assert_type(bare(1), str)
    assert_type(await called(1, flag=True), list[int])
    assert_type(launch(1), int)
    assert_type(Record(1).method(2), bytes)
    assert_type(Record(1).half, float)
    bare("1")  # wrong
    await called(1, flg=True)  # wrong
    launch()  # wrong
    Record("1")  # wrong
    Record(1).method(None)  # wrong
"""
CHECKERS = {
    "mypy": [sys.executable, "-m", "mypy"],
    "pyright": [shutil.which("pyright"), "--pythonpath", sys.executable],
}


@pytest.mark.parametrize("checker", CHECKERS)
def test_only_the_wrong_calls_are_errors(tmp_path, checker):
    if checker == "mypy":
        pytest.importorskip("mypy")
    elif not shutil.which(checker):
        pytest.skip(f"needs {checker}")
    (tmp_path / "usage.py").write_text(USAGE)
    done = subprocess.run([*CHECKERS[checker], tmp_path / "usage.py"], cwd=ROOT, capture_output=True, text=True)
    wrong = {str(number) for number, line in enumerate(USAGE.splitlines(), 1) if line.endswith("# wrong")}
    assert set(re.findall(r"usage\.py:(\d+)\S* (?:- )?error", done.stdout)) == wrong, done.stdout + done.stderr

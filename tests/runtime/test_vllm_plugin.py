import importlib.util
import tomllib

import pytest

from tests.helpers import ROOT

ENTRY = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["vllm.general_plugins"]
LOAD = f"import pkgutil; load = pkgutil.resolve_name({ENTRY['shapecheck']!r})"
WORKER = """
load(), load()
from vllm_gaudi.extension.bucketing.linear import warmup_range
try:
    print(warmup_range((9, 2, 8)))
except TypeError:
    print("refused")
"""


@pytest.fixture(autouse=True)
def _kernel(project):
    project.write("vllm_gaudi/extension/bucketing/linear.py", "def warmup_range(config): return 'ran'")


@pytest.mark.parametrize(("switch", "logged"), [("", False), ("0", False), ("yes", True)])
def test_it_does_nothing_until_switched_on(project, switch, logged):
    result = project.python("-c", LOAD + WORKER, SHAPECHECK_GUARD=switch)
    assert (result.stdout, "guards are off" in result.stderr) == ("ran\n", logged)


def test_it_says_so_if_the_mode_overrules_the_switch(project):
    result = project.python("-O", "-c", LOAD + WORKER, SHAPECHECK_GUARD="1")
    assert result.stdout == "ran\n" and "the mode is off" in result.stderr


def test_a_violation_is_saved_and_logged_once(project):
    result = project.python("-c", LOAD + WORKER, SHAPECHECK_GUARD="1", SHAPECHECK_CASES="saved")
    assert (result.stdout, result.stderr.count("error[bucket-min-above-max]")) == ("refused\n", 1)
    assert "saved: shapecheck replay saved/" in result.stderr


@pytest.mark.parametrize("setting", ['mode = "loud"', 'contracts = ["absent"]', 'contracts = ["leaves"]', "]["])
def test_it_never_breaks_start_up(project, setting):
    project.configure(setting)
    project.write("leaves.py", "raise SystemExit(3)")
    result = project.python("-W", "error", "-c", LOAD + WORKER, SHAPECHECK_GUARD="1")
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert "guards are off in this process" in result.stderr


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed")
@pytest.mark.parametrize(("switch", "outcome"), [("", "ran"), ("1", "refused")])
def test_vllms_own_loader_finds_it(project, switch, outcome):
    load = "from vllm.plugins import load_general_plugins as load"
    given = {"SHAPECHECK_GUARD": switch, "VLLM_PLUGINS": "shapecheck", "VLLM_NO_USAGE_STATS": "1"}
    result = project.python("-c", load + WORKER, VLLM_HOST_IP="127.0.0.1", **given)
    assert result.stdout.splitlines()[-1:] == [outcome], result.stderr


def test_a_misspelt_switch_is_named(project):
    result = project.python("-c", LOAD + WORKER, SHAPECHECK_GUARDS="1")
    assert result.stdout == "ran\n" and "did you mean SHAPECHECK_GUARD?" in result.stderr

import json
import shutil

import pytest

from tests.helpers import CASES


@pytest.mark.parametrize("options", [[], ["-n", "2"]])
def test_cases_are_collected_and_counted(pytester, options):
    shutil.copytree(CASES / "founding", pytester.path / "regressions")
    pytester.makefile(".json", config='{"format": "json"}', data="[1]", commented="// not JSON")
    pytester.makepyfile(
        """
        from shapecheck import contract

        def test_own():
            contract("n > 0")(lambda n: n)(1)
        """
    )
    result = pytester.runpytest_subprocess(*options)
    result.assert_outcomes(passed=14)
    result.stdout.re_match_lines([r"shapecheck: 15 calls checked: \d+ rules held, 8 violated, \d+ skipped"])


def test_a_case_that_differs_or_is_damaged_fails_without_a_traceback(pytester):
    bug = (CASES / "founding" / "ascend-5397-bug.json").read_text()
    pytester.makefile(".json", differs=json.dumps(json.loads(bug) | {"expect": "pass"}), cut=bug[:40])
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["*cut.json: not valid JSON*", "*differs.json: expected pass*", "*key has 8 tokens*"])
    result.stdout.no_fnmatch_line("*Traceback*")


def test_a_wrong_setting_stops_the_run(pytester):
    pytester.makepyprojecttoml('[tool.shapecheck]\nmode = "loud"')
    result = pytester.runpytest_subprocess()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*pyproject.toml: *mode*"])


def test_a_lone_surrogate_in_a_rules_name_crosses_from_an_xdist_worker(pytester):
    pytester.makepyfile(
        r"""
        from shapecheck.core.base.judgement import Judgement

        def test_skips():
            from shapecheck import contract
            contract("n > 0")(lambda n: n)(1)
            Judgement("kernel", {}).skip(["argument \udc80"], "unknown")
        """
    )
    result = pytester.runpytest_subprocess("-n", "1")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines([r"*skipped, unknown: argument \udc80 (1)"])


def test_case_files_alone_need_no_stand_in(pytester):
    shutil.copy(CASES / "founding" / "gaudi-432-bug.json", pytester.path)
    pytester.makefile(".json", other='{"format": "iso", "expect": "2020-01-01"}')
    result = pytester.runpytest_subprocess("--stand-ins", "torch_npu")
    assert result.ret == 0 and result.parseoutcomes()["passed"] == 1


@pytest.mark.parametrize("option", ["--setup-only", "--cache-show"])
def test_a_session_that_runs_no_test_needs_no_stand_in(pytester, option):
    pytester.makepyfile("def test_nothing(): ...")
    result = pytester.runpytest_subprocess("--stand-ins", "flash_attn", option)
    assert result.ret == 0 and "NOTHING WAS CHECKED" not in result.stdout.str()


def test_a_contract_s_module_may_import_a_package_that_only_a_stand_in_provides(pytester):
    pytester.makepyprojecttoml('[tool.shapecheck]\ncontracts = ["mine"]')
    pytester.makepyfile(mine="import flash_attn, shapecheck\n@shapecheck.contract_for('mine.op')\ndef op(): ...")
    pytester.makefile(".json", case='{"format": 1, "calls": [{"op": "mine.op", "kwargs": {}}]}')
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_calls_in_a_forked_child_are_counted(project):
    source = """
        import multiprocessing
        from shapecheck import contract

        def test_in_a_child():
            child = multiprocessing.get_context("fork").Process(target=contract("n > 0")(lambda n: n), args=[1])
            child.start()
            child.join()
    """
    assert "1 call checked: 1 rule held" in project.python("-m", "pytest", project.write("test_a.py", source)).stdout

import pytest

from shapecheck import ContractError, contract
from shapecheck.core.base import settings, versions

FULL = """[project]
description = "café"
[tool.shapecheck]
mode = "warn"
cases = "saved cases/é"
values = "all"
ignore = ["a", "b"]
versions = {vllm = "0.8.5+cu121", torch_npu = "2.8.0", chip = "910b"}
memory-budget = "1.5 GiB"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_nearest_file_is_read_however_it_was_saved(project, monkeypatch, encoding, newline):
    project.write("pyproject.toml", FULL.replace("\n", newline).encode(encoding))
    monkeypatch.chdir(project.write("a/b/c.txt", "").parent)
    assert settings.current() == settings.Settings(
        mode="warn",
        cases=project.path / "saved cases" / "é",
        values="all",
        ignore=("a", "b"),
        versions={"vllm": "0.8.5", "torch-npu": "2.8.0", "chip": "A2"},
        memory_budget=3 * 2**29,
        file=project.path / "pyproject.toml",
    )


def test_the_environment_overrides_the_file_which_is_read_once(project, monkeypatch):
    file = project.write("pyproject.toml", FULL)
    settings.current()
    file.unlink()
    for name, value in {"": "raise", "_CASES": "here", "_IGNORE": "x, f(a, b) > 0", "_VALUES": ""}.items():
        monkeypatch.setenv(f"SHAPECHECK{name}", value)
    found = settings.current()
    assert (found.mode, found.cases, found.values) == ("raise", project.path / "here", "all")
    assert found.ignore == ("x", "f(a, b) > 0")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('mod = "warn"', "unknown key 'mod'; did you mean 'mode'"),
        ('memory_budget = "1GiB"', "did you mean 'memory-budget'"),
        ('mode = "warning"', "did you mean 'warn'"),
        ("mode = true", "not one of raise, warn, off"),
        ('values = "device"', "not one of host, all"),
        ('ignore = "a"', "list of names"),
        ("cases = 3", "expected a path"),
        ('memory-budget = "big"', "not a size"),
        ('versions = "0.8.5"', "expected a table"),
        ("versions = {vllm = 0.8}", "in quotes"),
        ('versions = {vllm = "latest"}', "not a version of vllm"),
        ('versions = {vlm = "0.8.5"}', "did you mean 'vllm'"),
        ('versions = {compute-capability = "90"}', "write that of sm_90 as '9.0'"),
        ('versions = {chip = "310"}', "did you mean '310P'"),
        ("mode = warn", "cannot be read.*line 2"),
    ],
)
def test_a_wrong_setting_names_the_file_and_the_cause(project, text, cause):
    project.configure(text)
    with pytest.raises(ContractError, match=f"pyproject.toml: .*{cause}"):
        contract(lambda: None)
    result = project.shapecheck("rules")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "pyproject.toml" in result.stderr


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("SHAPECHECK", "of")
    with pytest.raises(ContractError, match=r"variable SHAPECHECK: .*did you mean 'off'"):
        settings.current()


@pytest.mark.parametrize(
    ("source", "cause"), [(None, "No module named"), ("def (", "SyntaxError"), ("1 / 0", "division")]
)
def test_a_contracts_module_that_does_not_import(project, source, cause):
    project.configure('contracts = ["mine"]')
    if source:
        project.write("mine.py", source)
    result = project.shapecheck("rules")
    assert result.exit_code == 2
    assert "cannot import 'mine'" in result.stderr
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [
        ("SHAPECHECK", "0", "did you mean 'off'"),
        ("SHAPECHECK", "on", "did you mean 'raise'"),
        ("SHAPECHECK_MODE", "off", "did you mean SHAPECHECK[?]"),
        ("SHAPECHECK_VALUE", "all", "did you mean SHAPECHECK_VALUES"),
        ("SHAPECHECK_MEMORY_BUDGET", "1GiB", "set memory-budget in"),
    ],
)
def test_a_slip_in_the_environment_names_what_was_meant(project, monkeypatch, variable, value, advice):
    monkeypatch.setenv("SHAPECHECK_GUARD", "1")
    assert settings.current().mode == "raise"
    monkeypatch.setenv(variable, value)
    settings.forget()
    with pytest.raises(ContractError, match=advice):
        settings.current()


def test_flashinfer_is_found_under_the_name_that_it_is_installed_by(project, monkeypatch):
    project.write("flashinfer_python-0.6.5.dist-info/METADATA", "Name: flashinfer-python\nVersion: 0.6.5\n")
    monkeypatch.syspath_prepend(project.path)
    assert versions.installed.__wrapped__("flashinfer") == "0.6.5"
    assert versions.parse_versions({"flashinfer_python": "0.6.7"}) == {"flashinfer": "0.6.7"}


def test_a_deleted_working_directory_has_the_defaults(project, monkeypatch):
    (gone := project.path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert settings.current() == settings.Settings()

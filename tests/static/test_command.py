"""`shapecheck check`: exit codes, waivers, and what it does as a process."""

import contextlib
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from tests.static.samples import CLEAN, FAULTY, UNDECIDED, WARNED


@pytest.mark.parametrize("form", ["text", "json", "github", "sarif"])
@pytest.mark.parametrize(
    ("source", "code"),
    [(CLEAN, 0), (UNDECIDED, 0), (WARNED, 0), ("", 0), (FAULTY, 1), ("def (", 2)],
    ids=["clean", "undecided", "warning", "empty", "error", "unreadable"],
)
def test_exit_codes(project, form, source, code):
    assert project.shapecheck("check", "--format", form, project.write("a.py", source)).exit_code == code


@pytest.mark.parametrize("arguments", [[], ["--format", "xml", "."]])
def test_wrong_usage_is_exit_code_2(project, arguments):
    assert project.shapecheck("check", *arguments).exit_code == 2


@pytest.mark.parametrize(
    ("setting", "said"), [('ignor = ["x"]', "did you mean 'ignore'"), ('contracts = ["absent"]', "'absent'")]
)
def test_a_wrong_setting_stops_the_check(project, setting, said):
    project.configure(setting)
    result = project.shapecheck("check", project.write("a.py", CLEAN))
    assert (result.exit_code, result.stdout) == (2, "")
    assert said in result.stderr


def test_no_cache_gives_the_same_report(project, check):
    path = project.write("a.py", FAULTY)
    assert check(path, "--no-cache") == check(path)


def test_a_folder_is_searched_without_hidden_folders_and_environments(project, check):
    for name in ("a.py", "deep/er/b.py", ".hidden/c.py", "env/d.py", "site-packages/e.py", "f.txt"):
        project.write(name, WARNED)
    project.write("env/pyvenv.cfg", "")
    report = check(".", "a.py", "deep/../a.py")
    assert [finding["path"] for finding in report["findings"]] == ["a.py", "deep/er/b.py"]
    assert report["summary"]["files"] == 2


@pytest.mark.parametrize(
    ("call", "written", "is_waived"),
    [
        ("attend(q, rows)", "attend(q, rows)  # shapecheck: ignore[T == n]", True),
        ("attend(q, rows)", "attend(q, rows)  # shapecheck: ignore[other, T == n]", True),
        ("attend(q, rows)", "attend(\n        q, rows\n    )  # shapecheck: ignore[T == n]", True),
        ("len(q) + 1)", "len(q) + 1)  # shapecheck: ignore[T == n]", True),
        ("attend(q, rows)", "attend(q, rows)  # shapecheck: ignore[other]", False),
        ("attend(q, rows)", "attend(q, rows)\n    # shapecheck: ignore[T == n]", False),
    ],
    ids=["on the call", "in a list", "on its last line", "on a caller", "another rule", "another line"],
)
def test_an_ignore_comment(project, check, call, written, is_waived):
    report = check(project.write("a.py", FAULTY.replace(call, written)), "--undecided")
    assert len(report["findings"]) == report["summary"]["violated"] == (not is_waived)
    assert [entry["reason"] for entry in report["undecided"]] == ["waived"] * is_waived


def test_an_ignore_comment_on_a_warning(project, check):
    source = WARNED.rstrip() + "  # shapecheck: ignore[quadratic-allocation]\n"
    assert check(project.write("a.py", source))["findings"] == []


def test_the_ignore_setting_and_its_variable(project, check, monkeypatch):
    project.write("a.py", FAULTY)
    project.write("b.py", WARNED)
    project.configure('ignore = ["T == n"]')
    assert [finding["rule"] for finding in check(".")["findings"]] == ["quadratic-allocation"]
    monkeypatch.setenv("SHAPECHECK_IGNORE", "quadratic-allocation")
    project.configure('ignore = ["T == n"]')
    assert [finding["rule"] for finding in check(".")["findings"]] == ["T == n"]


def test_the_output_does_not_depend_on_the_hash_seed(project):
    command = ["-m", "shapecheck", "check", "--format", "json", "--undecided", ROOT / "examples" / "founding"]
    first, *others = (project.python(*command, PYTHONHASHSEED=seed) for seed in "012")
    assert first.returncode == 1
    assert "kv-length-mismatch" in first.stdout
    assert [other.stdout for other in others] == [first.stdout] * 2


def test_neither_torch_nor_the_checked_code_is_imported(project):
    mark = "open('ran', 'w').close()\n"
    project.write("engine/__init__.py", mark)
    project.write("engine/kernels.py", mark)
    project.write("engine/model.py", f"{mark}from . import kernels\n{FAULTY}")
    project.configure('contracts = ["engine.kernels"]')
    result = project.python("-X", "importtime", "-m", "shapecheck", "check", "engine")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert result.returncode == 1
    assert "z3" in imported
    assert imported.isdisjoint({"torch", "engine"})
    assert not (project.path / "ran").exists()


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar_and_the_report_does_not(project):
    project.write("a.py", "")
    project.write("b.py", "")
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "shapecheck", "check", ".", "a.py"]
    shown = b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, text=True) as process:
        os.close(terminal)
        with open(screen, "rb", buffering=0) as stream, contextlib.suppress(OSError):  # Linux ends it with EIO.
            while chunk := stream.read(4096):
                shown += chunk
        report = process.stdout.read()
    assert all(part in shown for part in (b"Checking", b"1/2", b"2/2"))
    assert report == project.shapecheck("check", ".").stdout

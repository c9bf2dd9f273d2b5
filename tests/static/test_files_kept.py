"""Which files `check` reads, and that it harms none that it writes."""

import json
import os
import stat
import subprocess
import sys

import pytest

from shapecheck.static import baseline
from shapecheck.static.verdicts.results import Results

MISTAKE = "import torch\n\ndef f():\n    return torch.zeros(5, 3).view(4, 4)\n"
WARNED = "import torch\n\ndef mask(lengths):\n    return torch.ones(sum(lengths), sum(lengths))\n"
NAMES = ["top.py", "src/inner.py", "src/generated/made.py", "build/tracked.py", "build/loose.py"]
UPDATE = ["check", "--no-cache", "--update-baseline", "--baseline"]


def git(*words):
    return subprocess.run(["git", *words], check=True, capture_output=True, text=True).stdout.split()


@pytest.mark.parametrize("lines", ["*\n!*/\n!*.py\n", "generated\n!src\n", "\ufeffbuild/\r\n", "/*\n!/src\nsrc/*/\n"])
def test_the_files_are_those_that_git_lists(project, check, lines):
    def checked(folder="."):
        return {finding["path"] for finding in check(folder)["findings"]}

    project.write(".gitignore", lines)
    project.configure("")
    for name in NAMES:
        project.write(name, MISTAKE)
    outside, part = checked(), checked("src")
    git("init")
    listed = set(git("ls-files", "--others", "--exclude-standard", "*.py"))
    assert checked() == outside == listed
    assert checked("src") == part == {name for name in listed if name.startswith("src")}
    git("add", "--force", "build/tracked.py")
    assert checked() == listed | {"build/tracked.py"}
    assert checked("src/generated") == {"src/generated/made.py"}


def test_an_update_keeps_a_link_and_permissions(project):
    project.shapecheck(*UPDATE, "shared.json", project.write("a.py", ""))
    (shared := project.path / "shared.json").chmod(0o640)
    (project.path / "link.json").symlink_to(shared)
    project.shapecheck(*UPDATE, "link.json", project.write("a.py", MISTAKE))
    assert (project.path / "link.json").is_symlink()
    assert (len(json.loads(shared.read_text())["findings"]), stat.S_IMODE(shared.stat().st_mode)) == (1, 0o640)


def test_an_update_keeps_what_another_wrote_meanwhile(project):
    slow = baseline.Baseline(file := project.path / "accepted.json", must_exist=False)
    project.shapecheck(*UPDATE, file, project.write("a.py", MISTAKE))
    slow.update(Results(), [project.write("b.py", "")])
    assert [entry["path"] for entry in json.loads(file.read_text())["findings"]] == ["a.py"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("words", [["check", "a.py"], ["rules"], ["--help"]])
def test_a_full_disk_gives_one_line(project, words):
    project.write("a.py", MISTAKE)
    with open("/dev/full", "w") as full:
        done = subprocess.run([sys.executable, "-m", "shapecheck", *words], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (2, b"shapecheck: the output: No space left on device\n")


def test_a_warning_fails_the_check_on_request(project):
    project.write("a.py", WARNED)
    assert [project.shapecheck("check", "a.py", *more).exit_code for more in ([], ["--fail-on", "warning"])] == [0, 1]

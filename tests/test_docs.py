"""The code in the manual runs. The blocks of a page share a folder, which starts with a copy of the examples.

- A block with a first line such as `# name.py` is saved under that name.
- `python` is run. A last line that is marked `# error: text` must be refused with that text.
- `toml` is read as settings, and `json` is replayed as a case.
- In `console`, each `$` command is run. Its output must match, with `...` for any text, and so must `# exits with N`.
- `sh` needs an engine or a network, so only the options of each `shapecheck` command are checked.
"""

import doctest
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shapecheck import ContractViolation
from shapecheck.cli.main import main
from shapecheck.core.base import settings
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
NEED_NEWER_TORCH = ["docs/guards.md", "examples/model/README.md", "examples/own_kernel/README.md"]
BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")


def name_of(page):
    return str(page.relative_to(ROOT))


def run_python(project, code):
    _, marked, text = code.splitlines()[-1].partition("# error: ")
    if not marked:
        assert runpy.run_path(str(project.write("page.py", code)))
        return
    with pytest.raises(ContractViolation, match=re.escape(text)) as caught:
        runpy.run_path(str(project.write("page.py", code)))
    assert caught.value.findings[0].location == f"page.py:{len(code.splitlines())}"


def read_settings(project, code):
    file = project.write("pyproject.toml", code)
    assert settings.current() != settings.Settings(file=file)
    file.unlink()
    settings.forget()


def replay_case(project, code):
    assert project.shapecheck("replay", project.write("case.json", code)).exit_code == 0


def run_commands(project, code):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for command, expected in re.findall(r"(?ms)^\$ (.*?)\n(.*?)(?=^\$ |\Z)", code):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": os.environ | {"PATH": path}}
        done = subprocess.run(command, shell=True, text=True, timeout=300, **options)
        assert done.returncode == int(command.partition("# exits with ")[2] or 0), done.stdout
        pattern = expected.replace("\n\n", "\n<BLANKLINE>\n").replace("...\n", "...")
        assert doctest.OutputChecker().check_output(pattern.strip(), done.stdout.strip(), doctest.ELLIPSIS), done.stdout


def parse_commands(project, code):
    for line in re.findall(r"(?m)^(?:\w+=\S+ )*shapecheck (.*)", code):
        name, *arguments = shlex.split(line, comments=True)
        main.get_command(None, name).make_context(name, arguments)


RUNNERS = {"python": run_python, "toml": read_settings, "json": replay_case, "console": run_commands}
RUNNERS |= {"sh": parse_commands}


@pytest.mark.parametrize("page", [page for page in PAGES if "```" in page.read_text()], ids=name_of)
def test_the_code_runs(project, page):
    if torch.__version__ < "2.7" and name_of(page) in NEED_NEWER_TORCH:
        pytest.skip("its code needs torch 2.7")
    if page.name == "triton.md":
        pytest.importorskip("triton")
    if page.is_relative_to(ROOT / "examples"):
        shutil.copytree(page.parent, project.path, dirs_exist_ok=True)
    else:
        shutil.copytree(ROOT / "examples", project.path / "examples")
    for language, code in BLOCK.findall(page.read_text()):
        if named := re.match(r"# (\S+\.(?:py|toml))\n", code):
            project.write(named[1], code)
        elif language not in ("text", "yaml"):
            RUNNERS[language](project, code)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", BLOCK.sub("", page.read_text())):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", target.read_text()))
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], link


def test_the_rule_reference_is_current():
    for name, page in runpy.run_path(str(ROOT / "docs" / "make_rules.py"))["pages"]().items():
        assert page == (ROOT / "docs" / name).read_text(), "run `make docs`"

"""Each `python` block of the manual runs. A last line marked `# error: text` must be refused with that text."""

import re
import runpy

import pytest

from shapecheck import ContractViolation
from tests.helpers import ROOT


def blocks(language):
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    found = [(page, code) for page in pages for code in re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())]
    return [pytest.param(code, id=page.name) for page, code in found]


@pytest.mark.parametrize("code", blocks("python"))
def test_python(project, code):
    _, marked, text = code.splitlines()[-1].partition("# error: ")
    if not marked:
        assert runpy.run_path(str(project.write("page.py", code)))
        return
    with pytest.raises(ContractViolation, match=re.escape(text)) as caught:
        runpy.run_path(str(project.write("page.py", code)))
    assert caught.value.findings[0].location == f"page.py:{len(code.splitlines())}"


@pytest.mark.parametrize("code", blocks("json"))
def test_cases(project, code):
    assert project.shapecheck("replay", project.write("page.json", code)).exit_code == 0

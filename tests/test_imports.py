"""What the import linter cannot see."""

import ast
import importlib

import pytest

from shapecheck import ContractError
from shapecheck.core.contracts import listing
from tests.helpers import ROOT

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "shapecheck").rglob("*.py")}
PUBLIC = ["shapecheck", "shapecheck.extend", "shapecheck.sweep", "shapecheck.triton", "shapecheck.vocabulary"]


def test_no_import_of_our_own_hides_in_a_string():
    """The loader names the packs, which it finds as it does anyone's."""
    calls = [
        (path.name, node) for path, tree in SOURCES.items() for node in ast.walk(tree) if isinstance(node, ast.Call)
    ]
    importing = [
        (name, call) for name, call in calls if ast.unparse(call.func).endswith(("import_module", "__import__"))
    ]
    assert importing
    assert [
        name for name, call in importing if any(word in ast.unparse(call) for word in ("shapecheck", "__name__"))
    ] == []


def test_packs_import_only_public_names():
    public = {name: importlib.import_module(name).__all__ for name in PUBLIC}
    used = [
        (node.module, alias.name)
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if "packs" in path.parts and isinstance(node, ast.ImportFrom) and node.module.startswith("shapecheck")
        for alias in node.names
        if not node.module.startswith("shapecheck.packs")
    ]
    assert used
    assert [(module, name) for module, name in used if name not in public.get(module, ())] == []


def test_loading_the_packs_imports_no_torch(project):
    code = "import sys, shapecheck.core.contracts.loading as loading; loading.load_packs(); print(*sys.modules)"
    loaded = project.python("-c", code).stdout.split()
    assert "shapecheck.packs.ascend.attention.fused" in loaded
    assert "torch" not in loaded and "triton" not in loaded


def test_a_guard_imports_only_the_kernels_that_it_meets(project):
    project.write("torch_npu.py", "def npu_rms_norm(self, gamma, epsilon=1e-6): ...")
    code = """
import sys, shapecheck, torch_npu
def kernels(): return sum(name.startswith("shapecheck.packs.") for name in sys.modules)
with shapecheck.guard():
    print(kernels())
    try:
        torch_npu.npu_rms_norm("x", None)
    except shapecheck.ContractViolation:
        print(kernels())
"""
    before, after = map(int, project.python("-c", code).stdout.split())
    assert before == 0 < after < 20


def test_the_list_of_contracts_is_current(project):
    printed = project.python(str(ROOT / "docs" / "make_listing.py")).stdout
    assert printed == listing.FILE.read_text(), "run `make docs`"


def test_a_listed_contract_that_is_gone_is_named():
    with pytest.raises(ContractError, match="json does not declare acme"):
        listing.Listed("json", "json", True, "acme.pool").prepare()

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


EVICTING = """
import sys, torch, shapecheck, torch_npu
from unittest import mock

def arguments(index):
    query, cache, lengths = torch.ones(1, 2, 64).half(), torch.ones(2, 128, 2, 64).half(), torch.ones(1).int()
    return dict(query=query, key_cache=cache, value_cache=cache, num_kv_heads=2, num_heads=2, scale_value=0.1,
                block_table=torch.zeros(1, 1, dtype=index), context_lens=lengths, out=query)

def split():
    more = dict(mask=torch.zeros(128, 128).half(), seq_len=torch.ones(1).int())
    torch_npu._npu_paged_attention_splitfuse(**arguments(torch.int32), **more)

with shapecheck.guard():
    with mock.patch.dict(sys.modules):
        torch_npu._npu_paged_attention(**arguments(torch.int32))
    with mock.patch.dict(sys.modules):
        split()
    try:
        torch_npu._npu_paged_attention(**arguments(torch.int64))
    except shapecheck.ContractViolation as error:
        print(str(error).splitlines()[0])
print(sum(each.pack is None for each in shapecheck.core.contracts.registry.declared.values()))
"""


def test_a_kernel_that_is_first_met_under_mocked_modules_stays_checked(project):
    project.write("torch_npu.py", "def _npu_paged_attention(**k): ...\ndef _npu_paged_attention_splitfuse(**k): ...")
    finding, without_pack = project.python("-c", EVICTING).stdout.splitlines()
    assert "dtype-mismatch" in finding and without_pack == "0"


def test_a_projects_package_outlasts_the_later_import_of_ours(project):
    code = """
import shapecheck.extend
with shapecheck.guard():
    shapecheck.extend.Package("flash_attn", version="0.1")
with shapecheck.stand_ins("flash_attn"):
    import flash_attn
    print(flash_attn.__version__)
"""
    assert project.python("-c", code).stdout.startswith("0.1")

"""Each private name of another project is used in one file, and is still there. docs/architecture.md says what for."""

import importlib
import pkgutil
import re

import pytest
import torch

from tests.helpers import ROOT

USES = {
    "core/values/plans.py": ["torch:Tensor._version"],
    "core/values/reading.py": ["torch._subclasses.fake_tensor:is_fake", "torch:_C._functorch.is_batchedtensor"],
    "core/base/settings.py": ["os:environ._data"],
    "runtime/compiling.py": [
        "torch._dynamo.comptime:ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator",
        "torch._dynamo.variables:ConstDictVariable",
        "torch._dynamo.variables.lists:SizeVariable",
        "torch._subclasses:FakeTensorMode",
    ],
    "runtime/composites.py": [
        "torch:ops.aten.add.Tensor._op_dk",
        "torch:ops.aten.add.Tensor._dispatch_cache",
    ],
    "runtime/dispatch.py": [
        "torch.utils._python_dispatch:TorchDispatchMode",
        "torch.utils._pytree:tree_leaves",
    ],
    "runtime/operators.py": [
        "torch._ops:OpOverloadPacket",
        "torch._ops:TorchBindOpOverload",
        "torch._ops:OpOverload._can_decompose",
        "torch:ops.aten.add._op",
        "torch:ops.aten.add.Tensor._schema",
        "torch._guards:TracingContext",
        "torch._library.simple_registry:find_torch_dispatch_rule",
        "torch._subclasses.functional_tensor:FunctionalTensorMode",
        "torch._library.custom_ops:CustomOpDef",
    ],
    "runtime/patching.py": ["torch._dynamo.variables.functions:_spec_cache"],
    "runtime/schemas.py": [f"torch._library.infer_schema:SUPPORTED_{kind}_TYPES" for kind in ("PARAM", "RETURN")],
    "runtime/tracing.py": [
        "torch:_C._is_tracing",
        "torch:_C._len_torch_dispatch_stack",
        "torch:Tensor._has_symbolic_sizes_strides",
        "torch._subclasses:FakeTensor",
        "torch.fx._symbolic_trace:is_fx_tracing",
        "torch:_C._dynamo.eval_frame.set_code_exec_strategy",
    ],
    "device/naming.py": ["torch:_C._nn._parse_to"],
    "device/placement.py": ["torch.utils._device:_device_constructors", "torch:ops.aten.add._qualified_op_name"],
    "device/process.py": ["torch.utils._triton:has_triton_package"],
    "device/state.py": ["torch:_C.DisableTorchFunction"],
    "sweep/observing.py": ["torch._dynamo:exc"],
    "sweep/scenarios.py": ["_pytest.mark.expression:Expression"],
    "packs/ascend/collective/ranks.py": ["torch.distributed.distributed_c10d:_resolve_process_group"],
    "packs/ascend/package.py": ["torch:_C._dispatch_has_kernel_for_dispatch_key"],
    "packs/common/attention.py": ["torch:ops.aten._scaled_dot_product_flash_attention_for_cpu"],
}
# Older releases lack these, and the code does without them there.
SINCE = {"_spec_cache": "2.8", "set_code_exec_strategy": "2.7"}
PACKAGE = ROOT / "shapecheck"
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}


@pytest.mark.parametrize(("file", "name"), [(file, name) for file in USES for name in USES[file]])
def test_it_is_there_and_used_in_one_file(file, name):
    last = re.split("[.:]", name)[-1]
    mention = re.compile(rf"""[."]{last}\b(?!\()""" if last in ("_version", "_data") else rf"\b{last}\b")
    assert [other for other, text in SOURCES.items() if mention.search(text)] == [file]
    if torch.__version__ >= SINCE.get(last, "0"):
        assert pkgutil.resolve_name(name) is not None


def test_no_other_file_reaches_into_torch():
    private = re.compile(r"""(?<![\w"])torch(?:"\])?(?:\.(?!ops)\w+)*\._[a-zA-Z]|"torch\._(?!dynamo")""")
    running = {file: text for file, text in SOURCES.items() if not file.startswith("static")}  # That only names it.
    assert {file for file, text in running.items() if private.search(text)} <= USES.keys()


def test_the_mark_for_constant_results():
    from shapecheck.runtime.tracing import at_trace_time

    importlib.import_module("torch._dynamo")
    assert vars(at_trace_time(lambda: 0)) == vars(torch.compiler.assume_constant_result(lambda: 0))

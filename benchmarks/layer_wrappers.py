"""Holds the contracts of products, experts and convolutions against the Python half of the real functions.

    python benchmarks/layer_wrappers.py --vllm SITE_PACKAGES --sglang SITE_PACKAGES --causal-conv1d CHECKOUT

Nothing is imported from those folders. The functions are compiled from their source, and whatever else they name is a
mock. Each call is a passing case with one or two arguments changed. If the Python half raises, the contract must
refuse the call. The rules by which only the contract refuses are listed, to be compared with the kernel.
"""

import argparse
import ast
import builtins
import copy
import json
import math
import random
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

from shapecheck.cases.files import parse_case
from shapecheck.cases.replay import Replay, judge_calls
from shapecheck.core.contracts import loading

CASES = Path(__file__).parents[1] / "tests/cases/cuda"
DTYPES = ["bfloat16", "float16", "float32", "float8_e4m3fn", "int8", "int32", "int64"]
TRITON = SimpleNamespace(cdiv=lambda a, b: -(-a // b), next_power_of_2=lambda n: 1 << (n - 1).bit_length())
CONFIG = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64}


class Names(dict):
    def __missing__(self, name):
        return getattr(builtins, name) if hasattr(builtins, name) else self.setdefault(name, MagicMock())


class WithoutImports(ast.NodeTransformer):
    def visit_ImportFrom(self, node):
        return ast.Pass()


def load(files, **given):
    names = Names(torch=torch, triton=TRITON, F=torch.nn.functional, **given)
    for path, wanted in files.items():
        for node in ast.parse(path.read_text()).body:
            if getattr(node, "name", "") in wanted.split():
                node.decorator_list = []
                module = ast.fix_missing_locations(ast.Module([WithoutImports().visit(node)], []))
                exec(compile("from __future__ import annotations\n" + ast.unparse(module), str(path), "exec"), names)
    return names


def vllm_functions(root):
    layers = root / "vllm/model_executor/layers"
    platform = MagicMock(**{"is_rocm.return_value": False, "is_cuda.return_value": False})
    products = {
        root / "vllm/_custom_ops.py": "cutlass_scaled_mm",
        layers / "quantization/compressed_tensors/triton_scaled_mm.py": "triton_scaled_mm is_weak_contiguous",
    }
    names = load(products, current_platform=platform, use_tensor_descriptor=lambda _: False)
    names["torch"] = SimpleNamespace(**vars(torch) | {"ops": MagicMock()})
    for case in ("plain", "batched", "blocks", "triton"):
        yield f"vllm/scaled_mm/{case}", names["cutlass_scaled_mm"], {}
    names = load(
        {
            layers
            / "fused_moe/fused_moe.py": "fused_experts_impl dispatch_fused_moe_kernel invoke_fused_moe_triton_kernel"
        },
        current_platform=platform,
        functools=SimpleNamespace(partial=lambda *_, **__: lambda tokens: dict(CONFIG)),
        mk=MagicMock(**{"FusedMoEExpertsModular.adjust_N_for_activation": lambda width, _: width // 2}),
        moe_kernel_quantize_input=lambda A, A_scale, **_: (A, A_scale),
        _prepare_expert_assignment=lambda *_, **__: (torch.zeros(64), None, None),
        resolve_moe_use_td=lambda: False,
    )
    for case in ("plain", "parallel", "blocks"):
        yield f"vllm/moe/fused_experts/{case}", names["fused_experts_impl"], {"use_fp8_w8a8": [False, True]}


def sglang_functions(root):
    def quantise(x, group):
        return x, torch.ones(len(x), -(-x.shape[1] // group))

    names = load(
        {
            root / "sglang/srt/layers/moe/moe_runner/triton_utils/fused_moe.py": (
                "fused_experts_impl _fused_moe_kernel_sequence"
            ),
            root / "sglang/kernels/ops/moe/fused_moe_triton_kernels.py": "invoke_fused_moe_kernel",
        },
        padding_size=0,
        _use_aiter=False,
        _prepare_fused_moe_run=lambda *_, **__: (CONFIG, None, False, False, torch.zeros(64), None, None),
        _activation_row_filter=lambda **_: {},
        get_exec=lambda: MagicMock(**{"moe.enable_fused_moe_sum_all_reduce": False}),
        scaled_fp8_quant=lambda x, scale, **_: (x, scale),
        sglang_per_token_group_quant_fp8=quantise,
        sglang_per_token_group_quant_int8=quantise,
        per_token_quant_int8=lambda x: (x, None),
    )
    options = {name: [False, True] for name in ("no_combine", "inplace", "is_gated", "defer_sum", "use_fp8_w8a8")}
    options |= {"activation": ["gelu", "relu2", "tanh"], "gemm1_alpha": [1.7], "swiglu_limit": [7.0, 10.0]}
    for case in ("plain", "sglang-30595-fixed"):
        yield f"sglang/fused_experts/{case}", names["fused_experts_impl"], options
    home = root / "sglang/srt/layers/attention/mamba/causal_conv1d.py"
    names = load({home: "causal_conv1d_fn causal_conv1d_update"}, PAD_SLOT_ID=-1, _HAS_CONV1D_KERNEL=True)
    yield "sglang/causal_conv1d/plain", names["causal_conv1d_fn"], {"activation": [None, "swish", "gelu"]}
    yield "sglang/causal_conv1d/update", names["causal_conv1d_update"], {"activation": [None, "swish", "gelu"]}


def conv_functions(root):
    wanted = "CausalConv1dFn causal_conv1d_fn causal_conv1d_update"
    names = load(
        {root / "causal_conv1d/causal_conv1d_interface.py": wanted},
        __name__="causal_conv1d",
        staticmethod=staticmethod,
        causal_conv1d_fwd_function=lambda x, *_: x.clone(),
    )
    options = {"activation": [None, "swish", "gelu"]}
    more = {"return_final_states": [True], "seq_idx": [None]}
    yield "causal_conv1d/plain", names["causal_conv1d_fn"], options | more
    yield "causal_conv1d/update", names["causal_conv1d_update"], options


def change(rng, kwargs, options):
    name = rng.choice([name for name, value in kwargs.items() if isinstance(value, dict)] + list(options))
    if name in options:
        kwargs[name] = rng.choice(options[name])
        return
    given, kind = kwargs[name], rng.choice(["size", "size", "dtype", "stride"])
    if "torch_dtype" in given:
        given["torch_dtype"] = rng.choice(DTYPES[:3])
        return
    shape = given["tensor"]
    given.pop("values", None)
    if kind == "dtype":
        given["dtype"] = rng.choice(DTYPES)
    elif kind == "size":
        axis = rng.randrange(len(shape))
        shape[axis] = rng.choice([1, shape[axis] + 1, shape[axis] * 2])
        given.pop("stride", None)
    else:
        order, gap = rng.sample(range(len(shape)), len(shape)), rng.choice([1, 2])
        given["stride"] = [
            gap * math.prod(shape[at] for at in order[: order.index(axis)]) for axis in range(len(shape))
        ]


def real(value):
    if not isinstance(value, dict):
        return value
    if "torch_dtype" in value:
        return getattr(torch, value["torch_dtype"])
    strides = value.get("stride") or torch.empty(value["tensor"], device="meta").stride()
    return torch.empty_strided(value["tensor"], strides, dtype=getattr(torch, value["dtype"]), device="meta")


def compare(case, function, options, calls):
    """Prints which rules the Python half confirms, and returns how many of its refusals the contract missed."""
    rng, base = random.Random(0), json.loads((CASES / f"{case}.json").read_text())["calls"][0]
    confirmed, left, passed, missed = Counter(), Counter(), 0, 0
    for at in range(calls):
        call = copy.deepcopy(base)
        for _ in range(rng.randint(1, 2) if at else 0):
            change(rng, call["kwargs"], options)
        outcome = Replay(Path(case))
        judge_calls(parse_case({"format": 1, "calls": [call]}), outcome)
        errors = {finding.rule for finding in outcome.findings if finding.level == "error"}
        try:
            function(**{name: real(value) for name, value in call["kwargs"].items()})
        except Exception as error:
            confirmed.update(errors if len(errors) == 1 else ())
            if not errors:
                missed += 1
                print(f"MISSED {error!r}: {json.dumps(call)}")
        else:
            left.update(errors)
            passed += not errors
    print(f"{case}: {passed} of {calls} pass both, {missed} missed")
    print(f"  confirmed: {' '.join(sorted(confirmed))}\n  left to the kernel: {' '.join(sorted(left))}")
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sources = {"vllm": vllm_functions, "sglang": sglang_functions, "causal-conv1d": conv_functions}
    for name in sources:
        parser.add_argument(f"--{name}", type=Path, dest=name)
    parser.add_argument("--calls", type=int, default=150)
    given = vars(parser.parse_args())
    loading.load_packs()
    found = [each for name, functions in sources.items() if given[name] for each in functions(given[name])]
    return 1 if sum(compare(*each, given["calls"]) for each in found) else 0


if __name__ == "__main__":
    sys.exit(main())

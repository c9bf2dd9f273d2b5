"""Compares the FlashInfer contracts with the Python half of a release, whose compiled modules are mocked.

python benchmarks/flashinfer_calls.py FOLDER [--edits 150] [--seed 0]

FOLDER holds `pip install --no-deps --target FOLDER flashinfer-python apache-tvm-ffi nvidia-ml-py einops tabulate
requests tqdm`. Each case, and seeded edits of each passing case, go to both. It fails if FlashInfer raises on a call
that the contracts pass without a skip, or takes one that breaks a rule which its Python half is known to enforce.
"""

import argparse
import copy
import importlib
import json
import logging
import os
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

from shapecheck import Rule
from shapecheck.cases.files import parse_case
from shapecheck.cases.replay import Replay, judge_calls
from shapecheck.core.contracts import loading
from shapecheck.testing.saved import as_real

CASES = Path(__file__).parents[1] / "tests/cases/cuda/flashinfer"
# These have no Python half to speak of, or one that needs more than a mocked module.
LEFT_OUT = ("merge", "cudnn", "fmha_v2", "sparse_mla")
ENFORCED = {
    "mla-wrapper-arguments",
    "mla-wrapper-fp8",
    "mla-wrapper-lse-mode",
    "trtllm-block-scales",
    "trtllm-counters-too-small",
    "trtllm-host-lengths",
    "trtllm-table-alignment",
    "trtllm-window",
    "wrapper-dtype-mismatch",
    "wrapper-graph-buffers",
    "wrapper-mask-buffers",
}
# These are skipped on calls of every kind, and so excuse no exception.
OFTEN_SKIPPED = {"workspace-too-small", "wrapper-graph-plan", "block-id-out-of-range", "xqa-option"}
DTYPES = ["float16", "bfloat16", "float32", "float8_e4m3fn", "uint8"]
LACKING = re.compile("ModuleNotFoundError|unexpected keyword argument")
REPLACED = re.compile(r"_?get_\w*module")
gpu = mock.MagicMock(major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=2**18)


def on_host(function):
    return lambda *args, **options: function(*args, **{k: v for k, v in options.items() if k != "pin_memory"})


def load(folder):
    """FlashInfer on a GPU that does nothing."""
    os.environ["FLASHINFER_WORKSPACE_BASE"] = tempfile.mkdtemp()
    sys.path.insert(0, folder)
    flashinfer = importlib.import_module("flashinfer")
    replacements = {
        "get_compute_capability": lambda _: (gpu.major, 0),
        "_get_compute_capability": lambda _: (gpu.major, 0),
        "is_sm90a_supported": lambda _: gpu.major == 9,
        "is_sm100a_supported": lambda _: gpu.major == 10,
        "get_device_sm_count": lambda _: gpu.multi_processor_count,
        "device_support_pdl": lambda _: False,
        "determine_attention_backend": lambda *_, **__: "fa2",
        "_get_fa_shared_memory_limits": lambda *_: (2**18, 2**18),
    }
    compiled = mock.MagicMock()
    compiled.plan_with_staged_workspace_bytes.return_value = ([0] * 18, 0)
    for name, module in list(sys.modules.items()):
        for member in list(vars(module)) if name.startswith("flashinfer") else []:
            if member in replacements:
                setattr(module, member, replacements[member])
            elif REPLACED.fullmatch(member):
                setattr(module, member, lambda *_, **__: compiled)
    for member in ("Event", "device", "current_stream", "synchronize"):
        setattr(torch.cuda, member, mock.MagicMock())
    torch.cuda.get_device_properties = lambda *_: gpu
    torch.cuda.get_device_capability = lambda *_: (gpu.major, 0)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.empty, torch.zeros, torch.arange = map(on_host, (torch.empty, torch.zeros, torch.arange))
    torch.Tensor.pin_memory = lambda tensor: tensor
    return flashinfer


def real(form, value):
    """Only integers are read, so other tensors are left unfilled."""
    if isinstance(form, dict) and "tuple" in form:
        return tuple(map(real, form["tuple"], value))
    if isinstance(form, dict) and "torch_dtype" in form:
        return getattr(torch, form["torch_dtype"])
    if isinstance(form, dict) and "tensor" in form and not form["dtype"].startswith("int") and "offset" not in form:
        return torch.empty_strided(value.shape, value.stride(), dtype=getattr(torch, form["dtype"]))
    return as_real(value, "cpu", None)


def raised_by(flashinfer, calls):
    gpu.major = 9 if "Wrapper" in calls[0]["op"] else 10
    wrapper = None
    for call, parsed in zip(calls, parse_case({"format": 1, "calls": calls}).calls, strict=True):
        given = {name: real(form, parsed.arguments[name]) for name, form in call["kwargs"].items() if name != "self"}
        _, owner, name = call["op"].split(".")
        try:
            if name == "__init__":
                wrapper = getattr(flashinfer, owner)(**given)
            else:
                getattr(wrapper or getattr(flashinfer, owner), name)(**given)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    return None


def edited_tensor(form, rng):
    shape, kind = list(form["tensor"]), rng.choice(["dtype", "size", "size", "rank", "stride", "value"])
    if kind == "dtype":
        return form | {"dtype": "int64" if form["dtype"] == "int32" else rng.choice(DTYPES)}
    if kind == "stride" and max(shape) < 2**20:
        return form | {"stride": [2 * step for step in torch.empty(shape, device="meta").stride()]}
    if "values" in form:
        values = torch.tensor(form["values"])
        if kind == "value":
            values.view(-1)[rng.randrange(values.numel())] += rng.choice([-1, 1, 16])
        else:
            values = rng.choice([values[:-1], torch.cat([values, values[-1:]]), values[..., None]])
        return form | {"tensor": list(values.shape), "values": values.tolist()}
    axis = rng.randrange(len(shape))
    shape[axis] = max(rng.choice([shape[axis] + 1, shape[axis] - 1, shape[axis] // 2, shape[axis] * 2]), 1)
    return form | {"tensor": [1, *form["tensor"]] if kind == "rank" else shape}


def edited(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return max(rng.choice([value + 1, value - 1, value * 2, value // 2]), 1)
    if isinstance(value, list):
        return [edited(value[0], rng), *value[1:]]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        first = edited(value["tuple"][0], rng)
        return {"tuple": [first, rng.choice([first, value["tuple"][1]])]}
    if "record" in value:
        name = rng.choice(sorted(value["fields"]))
        return value | {"fields": value["fields"] | {name: edited(value["fields"][name], rng)}}
    return edited_tensor(value, rng) if "tensor" in value else {"torch_dtype": rng.choice(DTYPES)}


def generated(flashinfer, edits, rng):
    for path in sorted(CASES.rglob("*.json")):
        case = json.loads(path.read_text())
        if path.parent.name in LEFT_OUT or "settings" in case:
            continue
        label = f"{path.parent.relative_to(CASES)}/{path.stem}"
        if case["expect"] == "pass" and LACKING.search(raised_by(flashinfer, case["calls"]) or ""):
            print(f"{label}: left out, as this installation lacks what it uses")
            continue
        yield label, case["calls"]
        for _ in range(edits if path.stem.startswith("pass") else 0):
            calls = copy.deepcopy(case["calls"])
            given, name = rng.choice([(c["kwargs"], n) for c in calls for n in c["kwargs"] if "workspace" not in n])
            given[name] = edited(given[name], rng)
            yield f"{label} with {name}={json.dumps(given[name])}", calls


def explains(rule_name, text):
    modules = [module for name, module in sys.modules.items() if name.startswith("shapecheck.packs.cuda.flashinfer")]
    rules = [rule for module in modules for rule in vars(module).values() if isinstance(rule, Rule)]
    phrases = [phrase for rule in rules if rule.name == rule_name for phrase in rule.messages]
    return any(re.search(".*".join(map(re.escape, phrase.split("..."))), text, re.IGNORECASE) for phrase in phrases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--edits", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    flashinfer = load(options.folder)
    loading.load_packs()
    settings = {"versions": {"flashinfer": flashinfer.__version__}}
    totals, confirmed, explained, beyond, differences = Counter(), set(), set(), Counter(), {}
    for label, calls in generated(flashinfer, options.edits, random.Random(options.seed)):
        outcome = Replay(Path("generated"))
        judge_calls(parse_case({"format": 1, "calls": calls, "settings": settings}), outcome)
        broken = {finding.rule for finding in outcome.findings if finding.level == "error"}
        text = raised_by(flashinfer, calls)
        if text and LACKING.search(text):
            totals["left out"] += 1
        elif text and broken:
            totals["both refuse"] += 1
            confirmed |= broken if len(broken) == 1 else set()
            explained |= {rule for rule in broken if explains(rule, text)}
        elif text and (outcome.skipped.keys() - OFTEN_SKIPPED or outcome.findings):
            totals["FlashInfer raises, the contract skips or warns"] += 1
        elif text:
            differences[label] = f"only FlashInfer refuses: {text[:200]}"
        elif broken & ENFORCED:
            differences[label] = f"only the contract refuses: {sorted(broken)}"
        else:
            totals["only the contract refuses, for the compiled half" if broken else "both pass"] += 1
            beyond.update(broken)
    for label, difference in differences.items():
        print(f"{label}: {difference}")
    print(f"FlashInfer {flashinfer.__version__}: {dict(totals)}; {len(differences)} differences")
    print(f"{len(confirmed)} rules confirmed: {' '.join(sorted(confirmed))}")
    print(f"{len(explained)} rules whose messages matched: {' '.join(sorted(explained))}")
    print(f"Broken without an exception: {dict(beyond)}")
    return bool(differences)


if __name__ == "__main__":
    sys.exit(main())

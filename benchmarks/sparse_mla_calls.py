"""Compares the contract of FlashInfer's sparse MLA wrapper with the real one, whose compiler and launch are mocked.

python benchmarks/sparse_mla_calls.py FOLDER [--edits 300] [--seed 0]

FOLDER is as for flashinfer_calls.py, with nvidia-cutlass-dsl too. The wrapper checks everything in Python, so any
call that only one side refuses is a difference, unless the contract skips a rule.
"""

import argparse
import copy
import importlib
import json
import random
import site
import sys
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from flashinfer_calls import CASES, LACKING, edited, explains, gpu, load, real
from torch.overrides import TorchFunctionMode

from shapecheck.cases.files import parse_case
from shapecheck.cases.replay import Replay, judge_calls
from shapecheck.core.contracts import loading

WORDS = ["native", "nvfp4", "nvfp4.fp8rope", "fp8", "NHD", "HND", "fp32", "ue8m0"]
OPTIONS = {
    "plan": {
        **dict.fromkeys(["kv_cache_format", "extra_kv_cache_format", "kv_layout", "out_scale_format"], WORDS),
        **dict.fromkeys(["packed_query", "use_attention_sinks", "assume_valid_prefix", "compile"], (False, True)),
        **dict.fromkeys(["softmax_scale", "output_scale", "kv_cache_scale"], (-1.0, 0.0, 0.5, 1.0)),
        **dict.fromkeys(["max_extra_topk", "num_output_groups", "max_topk", "batch_size"], (-1, 0, 2, 3)),
        **dict.fromkeys(["qk_rope_head_dim", "output_quant_block_size", "kv_lora_rank"], (0, 32, 64, 128, 512)),
    },
    "run": dict.fromkeys(["softmax_scale", "output_scale", "kv_cache_scale"], (-1.0, 0.0, 0.5, 1.0)),
}


class OnGpu(TorchFunctionMode):
    """Tensors are made on the host, and say that they are on a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function == torch.Tensor.device.__get__:
            return torch.device("cuda", 0)
        return function(*args, **{name: value for name, value in (kwargs or {}).items() if name != "device"})


def load_wrapper(folder):
    site.addsitedir(folder)
    flashinfer = load(folder)
    gpu.major = 10
    torch.cuda.current_device = lambda: 0
    home = importlib.import_module("flashinfer.attention.prims_ts.mla_decode")
    for name in vars(home):
        if name.lstrip("_") in ("get_compiled_mla_decode", "launch_mla_decode"):
            setattr(home, name, mock.MagicMock())
    return flashinfer.__version__, home.BatchSparseMLADecodePagedTSWrapper


def strided(form, value):
    """Keeps the strides and the offset of any tensor, and leaves no NaN in it."""
    made = real(form, value)
    if not isinstance(made, torch.Tensor):
        return made
    reach = sum((size - 1) * step for size, step in zip(value.shape, value.stride(), strict=True))
    storage = torch.zeros(value.storage_offset() + max(reach, 0) + 1 + 2**16, dtype=made.dtype)
    view = storage.as_strided(value.shape, value.stride(), value.storage_offset())
    return view.copy_(made) if "values" in form else view


def raised_by(kind, calls):
    parsed = parse_case({"format": 1, "calls": calls}).calls
    given = [
        {name: strided(form, each.arguments[name]) for name, form in call["kwargs"].items()}
        for call, each in zip(calls, parsed, strict=True)
    ]
    try:
        with OnGpu():
            wrapper = kind(**given[0])
            for call, arguments in zip(calls[1:], given[1:], strict=True):
                getattr(wrapper, call["op"].rpartition(".")[2])(**arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def edit(calls, rng):
    call = rng.choice(calls[1:] + calls[2:])
    given, method, kind = call["kwargs"], call["op"].rpartition(".")[2], rng.random()
    name = rng.choice(sorted(OPTIONS[method] if kind < 0.3 else given))
    is_tensor = isinstance(given.get(name), dict) and "tensor" in given[name]
    if kind < 0.3:
        given[name] = rng.choice(OPTIONS[method][name])
    elif is_tensor and kind < 0.4:
        given[name] = None
    elif is_tensor and kind < 0.5:
        given[name] |= {"offset": rng.choice([1, 4, 16])}
    else:
        given[name] = edited(given[name], rng)
        if is_tensor and len(given[name].get("stride", given[name]["tensor"])) != len(given[name]["tensor"]):
            del given[name]["stride"]
    return f"{method}({name}={json.dumps(given[name])})"


def generated(edits, rng):
    for path in sorted((CASES / "prims_ts/sparse_mla").glob("*.json")):
        case = json.loads(path.read_text())
        if "settings" in case or len(case["calls"]) == 1 or case["calls"][-1].get("capturing"):
            continue
        yield path.stem, case["calls"]
        for _ in range(edits if case["expect"] == "pass" else 0):
            calls = copy.deepcopy(case["calls"])
            yield f"{path.stem} with {edit(calls, rng)}", calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--edits", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    version, kind = load_wrapper(options.folder)
    loading.load_packs()
    totals, confirmed, explained, differences = Counter(), set(), set(), {}
    for label, calls in generated(options.edits, random.Random(options.seed)):
        outcome = Replay(Path("generated"))
        judge_calls(parse_case({"format": 1, "calls": calls}), outcome)
        broken, text = {finding.rule for finding in outcome.findings}, raised_by(kind, calls)
        if text and LACKING.search(text):
            totals["left out"] += 1
        elif bool(text) == bool(broken):
            totals["both refuse" if text else "both pass"] += 1
            confirmed |= broken if len(broken) == 1 else set()
            explained |= {rule for rule in broken if explains(rule, text)}
        elif text and outcome.skipped:
            totals["FlashInfer raises, the contract skips"] += 1
        else:
            differences[label] = f"only FlashInfer refuses: {text[:200]}" if text else f"only {sorted(broken)}"
    for label, difference in differences.items():
        print(f"{label}: {difference}")
    print(f"FlashInfer {version}: {dict(totals)}; {len(differences)} differences")
    print(f"{len(confirmed)} rules confirmed: {' '.join(sorted(confirmed))}")
    print(f"{len(explained)} rules whose messages matched: {' '.join(sorted(explained))}")
    return bool(differences)


if __name__ == "__main__":
    sys.exit(main())

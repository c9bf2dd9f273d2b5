"""Compares contracts with the Python halves of FlashAttention 4, FlashMLA and sgl-kernel, on generated calls.

    python benchmarks/flash_wrappers.py FLASH_ATTENTION FLASH_MLA SGL_KERNEL

The first two are checkouts, and the third an unpacked wheel of sgl-kernel 0.3.21. Compiled code is mocked, so only
arguments that Python checks are varied. A call counts as refused if every GPU generation refuses it.
"""

import builtins
import random
import sys
import types
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

from shapecheck.cases.files import parse_case
from shapecheck.cases.replay import Replay, judge_calls
from shapecheck.core.contracts.loading import load_packs

CALLS = 400
FP8 = "float8_e4m3fn"


def t(*shape, dtype="bfloat16"):
    return {"tensor": list(shape), "dtype": dtype}


def ints(*shape):
    return t(*shape, dtype="int32")


def loaded(path):
    """The module, with a mock for each import but torch and the standard library."""

    def importing(name, *args):
        is_real = name == "torch" or name.partition(".")[0] in sys.stdlib_module_names
        return __import__(name, *args) if is_real else mock.MagicMock()

    module = sys.modules["wrapper"] = types.ModuleType("wrapper")
    module.__builtins__ = vars(builtins) | {"__import__": importing}
    exec(compile(path.read_text(), path, "exec"), vars(module))
    return module


def refuses(function, **arguments):
    try:
        with mock.patch.object(torch, "ops"):
            function(**arguments)
    except (AssertionError, NotImplementedError):
        return True
    return False


def flash_attention_4(root):
    module = loaded(root / "flash_attn/cute/interface.py")
    module.maybe_contiguous = lambda array, **_: array

    def refused(arguments):
        return all(refuses(module._flash_attn_fwd, **arguments, _arch=arch) for arch in (90, 100))

    def heads(width, value_width, dtype="bfloat16"):
        return {
            "q": t(9, 8, width, dtype=dtype),
            "k": t(8, 128, 2, width, dtype=dtype),
            "v": t(8, 128, 2, value_width, dtype=dtype),
        }

    base = heads(64, 64) | {"cu_seqlens_q": ints(3), "seqused_k": ints(2), "page_table": ints(2, 4)}
    edits = [heads(*widths) for widths in [(72, 72), (60, 60), (192, 128), (256, 256), (320, 320), (128, 512)]]
    edits += [heads(64, 64, dtype) for dtype in ("float16", "float32", FP8)]
    edits += [{"q": t(9, 7, 64)}, {"q": t(9, 8, 64, dtype="float16")}, {"v": t(9, 128, 2, 64)}]
    edits += [{"page_table": ints(3, 4)}, {"page_table": t(2, 4, dtype="int64")}, {"cu_seqlens_k": ints(3)}]
    edits += [{"seqused_k": ints(3)}, {"seqused_q": ints(2)}, {"cu_seqlens_q": t(3, dtype="int64")}]
    edits += [{"learnable_sink": t(8)}, {"learnable_sink": t(2)}, {"score_mod": "a function", "softcap": 30.0}]
    edits += [{"qv": t(9, 8, 64)}, heads(64, 512) | {"qv": t(9, 8, 512)}, {"gather_kv_indices": ints(9, 128)}]
    return "flash_attn.cute.flash_attn_varlen_func", base, edits, refused


def flash_mla(root):
    module = loaded(root / "flash_mla/flash_mla_interface.py")
    module.flash_mla_cuda.sparse_decode_fwd.return_value = [None] * 4
    first = {"b": 2, "s_q": 1, "h_q": 64, "page_block_size": 64, "h_k": 1, "causal": False, "topk": 64}

    def refused(arguments):
        schedule = module.FlashMLASchedMeta()
        if arguments["tile_scheduler_metadata"]["fields"]["config"]:
            others = {"is_fp8_kvcache": True, "extra_page_block_size": None, "extra_topk": None}
            schedule = module.FlashMLASchedMeta(True, schedule.Config(**first, **others))
        return refuses(module.flash_mla_with_kvcache, **arguments | {"tile_scheduler_metadata": schedule})

    def scheduled(config):
        return {"tile_scheduler_metadata": {"record": "flash_mla.FlashMLASchedMeta", "fields": {"config": config}}}

    base = {"q": t(2, 1, 64, 576), "k_cache": t(8, 64, 1, 656, dtype="uint8"), "indices": ints(2, 1, 64)}
    base |= {"block_table": None, "cache_seqlens": None, "head_dim_v": 512, "is_fp8_kvcache": True} | scheduled(None)
    edits = [scheduled({"record": "flash_mla.Config", "fields": first}), {"causal": True}, {"is_fp8_kvcache": False}]
    edits += [{"q": t(2, 1, 128, 576)}, {"indices": ints(2, 1, 128)}, {"k_cache": t(4, 128, 1, 656, dtype="uint8")}]
    return "flash_mla.flash_mla_with_kvcache", base, edits, refused


def cutlass_mla(root):
    module = loaded(root / "sgl_kernel/attention.py")
    base = {"q_nope": t(2, 16, 512), "q_pe": t(2, 16, 64), "kv_c_and_k_pe_cache": t(8, 64, 576), "seq_lens": ints(2)}
    base |= {"page_table": ints(2, 4), "workspace": t(64, dtype="uint8"), "sm_scale": 0.1}
    edits = [{"q_nope": t(2, heads, 512), "q_pe": t(2, heads, 64)} for heads in (128, 129)]
    edits += [{"q_pe": t(2, 16, 32)}, {"q_pe": t(2, 16, 64, dtype="float16")}, {"seq_lens": t(2, dtype="int64")}]
    edits += [{"kv_c_and_k_pe_cache": t(8, *sizes)} for sizes in [(16, 576), (32, 576), (128, 576), (64, 512)]]
    edits += [{"page_table": ints(*sizes)} for sizes in [(2, 3), (2, 8), (2, 0), (3, 4)]]
    return (
        "sgl_kernel.cutlass_mla_decode",
        base,
        edits,
        lambda arguments: refuses(module.cutlass_mla_decode, **arguments),
    )


def real(value):
    is_tensor = isinstance(value, dict) and "tensor" in value
    return torch.empty(value["tensor"], dtype=getattr(torch, value["dtype"])) if is_tensor else value


def compare(op, base, edits, refused):
    """Prints each disagreement, and returns their count. A rule is confirmed by a refusal that it alone explains."""
    generator, confirmed, disagreements = random.Random(0), Counter(), 0
    for _ in range(CALLS):
        changes = {
            name: value for edit in generator.sample(edits, generator.randint(1, 2)) for name, value in edit.items()
        }
        outcome = Replay(Path("case"))
        judge_calls(parse_case({"format": 1, "calls": [{"op": op, "kwargs": base | changes}]}), outcome)
        rules = {finding.rule for finding in outcome.findings if finding.level == "error"}
        if bool(rules) != refused({name: real(value) for name, value in (base | changes).items()}):
            disagreements += 1
            print(f"{op}: the contract finds {sorted(rules)} in {changes}")
        elif len(rules) == 1:
            confirmed.update(rules)
    print(f"{op}: {CALLS} calls, {disagreements} disagreements; confirmed: {', '.join(sorted(confirmed))}")
    return disagreements


if __name__ == "__main__":
    load_packs()
    subjects = zip((flash_attention_4, flash_mla, cutlass_mla), sys.argv[1:], strict=True)
    sys.exit(bool(sum(compare(*subject(Path(root))) for subject, root in subjects)))

"""The NZ storage format. It leaves a tensor's shape as it is, and only torch_npu can tell it."""

import enum
import sys

from shapecheck import Rule, require
from shapecheck.packs.ascend import sources
from shapecheck.vocabulary import Array, unknown

FORMAT = enum.IntEnum("FORMAT", {"NCHW": 0, "NHWC": 1, "ND": 2, "NC1HWC0": 3, "FRACTAL_Z": 4, "FRACTAL_NZ": 29})
BASE_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW.

NOT_NZ = Rule(
    "storage-not-nz",
    "the kernel takes this tensor only in the NZ storage format, whatever its shape",
    "warning",
    hint="cast it once with torch_npu.npu_format_cast(x, 29), after setting torch.npu.config.allow_internal_format",
    source=sources.ATB + "; the manual of npu_mla_prolog; the WeightNz operators' checks in vllm-ascend's csrc/gmm",
    messages=("weight Format expect is FRACTAL_NZ", "Cache format only support NZ"),
)


def always_plain(tensor: Array) -> int:
    """The stand-in for `get_npu_format`."""
    return FORMAT.ND


def storage_format(array: Array) -> Array:
    ask = getattr(sys.modules.get("torch_npu"), "get_npu_format", always_plain)
    # A case file's tensor has no address, and asking for it skips the rule.
    if ask is always_plain or array.is_cpu or not array.data_ptr():
        return unknown("only a tensor on a real NPU has a storage format")
    return int(ask(array))


def check_nz(array: Array) -> None:
    require(storage_format(array) not in BASE_FORMATS, NOT_NZ)

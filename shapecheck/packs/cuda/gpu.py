"""Limits that depend on the GPU's generation, which the `versions` setting names as `compute-capability = "9.0"`."""

from typing import Any

from shapecheck import Rule, require
from shapecheck.vocabulary import unknown, version_in

SETTING = "compute-capability"
FROM_AMPERE = ">=8"
HOPPER = "==9.*"
BLACKWELL = "==10.*"
HOPPER_OR_BLACKWELL = ">=9,<11"
SM120 = "==12.*"
NOT_NAMED = f"it depends on the GPU, and the versions setting has no {SETTING}"

_SOURCE = "source: the checks of the architecture in each kernel's host code"

KERNEL = Rule(
    "unsupported-gpu",
    f"the kernel is not built for the GPU that the versions setting names as {SETTING}",
    hint="choose another attention backend for this GPU",
    source=_SOURCE,
)
OPTION = Rule(
    "unsupported-on-gpu",
    f"the kernel takes this only on other GPUs than the one that the versions setting names as {SETTING}",
    hint="change the argument, or choose another attention backend for this GPU",
    source=_SOURCE,
)


def is_named() -> bool:
    return version_in(SETTING, ">=0")


def is_named_as(capabilities: str) -> bool:
    return version_in(SETTING, capabilities)


def is_in(capabilities: str) -> Any:
    """For a call that only some GPUs take. A rule that asks is skipped unless the GPU is named."""
    return version_in(SETTING, capabilities) if is_named() else unknown(NOT_NAMED)


def check_kernel(capabilities: str, rule: Rule = KERNEL) -> None:
    """A GPU that is not named is taken to be one that has the kernel."""
    if is_named():
        is_built_for_this_gpu = version_in(SETTING, capabilities)
        require(is_built_for_this_gpu, rule)

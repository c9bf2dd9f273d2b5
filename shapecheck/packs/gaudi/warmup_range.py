"""vllm-gaudi's `warmup_range`. The rules were checked against the real function on a CPU."""

from collections.abc import Sequence

from shapecheck import Rule, contract_for, require
from shapecheck.vocabulary import is_lengths, lengths

_SOURCE = "source: vllm_gaudi/extension/bucketing/linear.py; vllm-gaudi#432"
_SETTINGS = "VLLM_<PHASE>_<DIM>_BUCKET"

FORM = Rule(
    "bucket-config-form",
    "a bucket setting is three integers: minimum, step, maximum",
    hint="pass (min, step, max)",
    source=_SOURCE,
)
NEGATIVE = Rule(
    "bucket-min-negative",
    "doubling a negative minimum never reaches the step, so warm-up hangs",
    hint=f"set {_SETTINGS}_MIN to 0 or more",
    source=_SOURCE,
)
STEP = Rule(
    "bucket-step-not-positive",
    "buckets advance by the step",
    hint=f"set {_SETTINGS}_STEP to 1 or more",
    source=_SOURCE,
)
ORDER = Rule(
    "bucket-min-above-max",
    "a bucket range runs from its minimum up to its maximum",
    hint=f"lower {_SETTINGS}_MIN; code that clamps the maximum must clamp the minimum too",
    source=_SOURCE,
    messages=("Min. batch size cannot be greater than max. batch size", "bucket_min cannot be greater than bucket_max"),
)
EMPTY = Rule(
    "bucket-range-empty",
    "from the step upwards, buckets are its multiples, and none lies between minimum and maximum",
    hint=f"round {_SETTINGS}_MIN down to a multiple of the step",
    source=_SOURCE,
)


@contract_for("vllm_gaudi.extension.bucketing.linear.warmup_range")
def warmup_range(config: Sequence[int]) -> None:
    require(is_lengths(config) and len(config) == 3, FORM, stop=True)
    minimum, step, maximum = lengths(config)
    require(minimum >= 0, NEGATIVE)
    require(step >= 1, STEP, stop=True)
    require(minimum <= maximum, ORDER, stop=True)
    if minimum >= step:
        first_bucket = (minimum + step - 1) // step * step
        require(first_bucket <= maximum, EMPTY)

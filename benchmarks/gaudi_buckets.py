"""vllm-gaudi's real linear bucketing under `guard()`, against what it does unguarded.

python benchmarks/gaudi_buckets.py PATH_OF_A_VLLM_GAUDI_CHECKOUT
"""

import collections
import importlib
import itertools
import logging
import os
import sys
import types
from pathlib import Path

from shapecheck import ContractViolation, guard

BLOCK_SIZE = 128


def load(checkout):
    """The bucketing module alone: the package around it needs vLLM and a Gaudi card."""
    for name in ("vllm_gaudi", "vllm_gaudi.extension", "vllm_gaudi.extension.bucketing"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(checkout.joinpath(*name.split(".")))]
    config = types.SimpleNamespace(prefix_caching=False, use_contiguous_pa=True)
    sys.modules["vllm_gaudi.extension.runtime"] = types.SimpleNamespace(get_config=lambda: config)
    sys.modules["vllm_gaudi.extension.logger"] = types.SimpleNamespace(logger=logging.getLogger)
    return importlib.import_module("vllm_gaudi.extension.bucketing.linear").LinearBucketingStrategy()


def buckets(strategy, blocks, **variables):
    for key in ("MIN", "STEP", "MAX"):
        os.environ.pop(f"VLLM_DECODE_BLOCK_BUCKET_{key}", None)
    os.environ.update({f"VLLM_DECODE_BLOCK_BUCKET_{k}": str(v) for k, v in variables.items() if v is not None})
    return strategy.get_range(strategy.get_decode_cfgs(256, BLOCK_SIZE, 8192, 4096, blocks)[2])


def unguarded(strategy, blocks, **variables):
    try:
        return "good" if buckets(strategy, blocks, **variables) else "empty"
    except AssertionError:
        return "assertion"


def main():
    strategy = load(Path(sys.argv[1]))
    with guard():
        for minimum in (1024, 400, -1, None, 384):
            try:
                print(f"MIN={minimum}: accepted, {buckets(strategy, 500, MIN=minimum)}")
            except ContractViolation as violation:
                print(f"MIN={minimum}: {violation}")

    outcomes = collections.Counter()
    minima, steps = (None, 0, 1, 3, 100, 128, 129, 400, 500, 1024), (None, 1, 32, 100, 256, 1000)
    for blocks, low, step, high in itertools.product((1, 50, 128, 500, 4096), minima, steps, minima[:-2]):
        real = unguarded(strategy, blocks, MIN=low, STEP=step, MAX=high)
        try:
            with guard():
                buckets(strategy, blocks, MIN=low, STEP=step, MAX=high)
            outcomes[real, "accepted"] += 1
        except ContractViolation as violation:
            outcomes[real, violation.findings[0].rule] += 1
    print(f"\n{outcomes.total()} settings, unguarded and guarded:")
    for (real, guarded), count in sorted(outcomes.items()):
        print(f"{count:6}  {real:10} {guarded}")


if __name__ == "__main__":
    main()

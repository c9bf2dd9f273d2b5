"""vllm-gaudi's real linear bucketing, under settings that Hypothesis chooses. It finds an empty range.

PYTHONPATH=PATH_OF_A_VLLM_GAUDI_CHECKOUT pytest examples/vllm_gaudi
"""

import importlib.util
import logging
import os
import sys
import types
from unittest import mock

from hypothesis import given, settings

from shapecheck import guard
from shapecheck.testing import bucket_settings


def linear_strategy(checkout):
    """The bucketing module alone: the package around it needs vLLM and a Gaudi card."""
    for name in ("vllm_gaudi", "vllm_gaudi.extension", "vllm_gaudi.extension.bucketing"):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [os.path.join(checkout, *name.split("."))]
    config = types.SimpleNamespace(prefix_caching=False, use_contiguous_pa=True)
    sys.modules["vllm_gaudi.extension.runtime"] = types.SimpleNamespace(get_config=lambda: config)
    sys.modules["vllm_gaudi.extension.logger"] = types.SimpleNamespace(logger=logging.getLogger)
    return importlib.import_module("vllm_gaudi.extension.bucketing.linear").LinearBucketingStrategy()


def test_decode_buckets():
    strategy = linear_strategy(os.path.dirname(importlib.util.find_spec("vllm_gaudi").submodule_search_locations[0]))

    @settings(deadline=None, derandomize=True, database=None)
    @given(bucket_settings(ordered=False))
    def has_buckets(chosen):
        with mock.patch.dict(os.environ, chosen.environment("VLLM_DECODE_BLOCK_BUCKET")):
            _, _, blocks = strategy.get_decode_cfgs(256, 128, 8192, 4096, max_blocks=500)
        assert strategy.get_range(blocks)

    with guard():
        has_buckets()

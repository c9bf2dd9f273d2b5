import itertools

import pytest

from examples.founding.cpu_engine import warmup_range
from tests.packs.calls import call, found

OP = "vllm_gaudi.extension.bucketing.linear.warmup_range"


@pytest.mark.parametrize(
    ("config", "rule"),
    [
        ([1, 128, 500], ""),
        ([0, 128, 0], ""),
        ({"tuple": [384, 128, 384]}, ""),
        ([400, 128, 500], "bucket-range-empty"),
        ([1024, 128, 500], "bucket-min-above-max"),
        ([-1, 128, 500], "bucket-min-negative"),
        ([1, 0, 500], "bucket-step-not-positive"),
        ([1, 128], "bucket-config-form"),
        ([1, 128, 500, 9], "bucket-config-form"),
        ([1, 128, 500.0], "bucket-config-form"),
    ],
)
def test_settings(config, rule):
    assert found(call(OP, {"config": config})) == rule


def test_a_setting_is_refused_exactly_when_it_gives_no_bucket():
    for config in itertools.product(range(8), range(1, 5), range(8)):
        assert bool(found(call(OP, {"config": list(config)}))) == (not warmup_range(config)), config

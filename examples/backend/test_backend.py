import pytest
from backend import forward
from hypothesis import given, settings

from shapecheck.testing import BATCHES, batches


def check(batch):
    x = batch.inputs()
    x.check(forward(x.query, x.key, x.value, x.kv_cache, x.common_attn_metadata(), batch.window))


@pytest.mark.parametrize("batch", BATCHES, ids=str)
def test_standard_batches(batch):
    check(batch)


@settings(deadline=None, derandomize=True, database=None, max_examples=25)
@given(batches())
def test_any_batch(batch):
    check(batch)

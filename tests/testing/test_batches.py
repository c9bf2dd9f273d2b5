import dataclasses

import pytest
import torch
from hypothesis import find, given, settings

from shapecheck.testing import BATCHES, Batch, batches, bucket_settings

QUICK = settings(max_examples=40, deadline=None, derandomize=True, database=None)
SEARCH = settings(QUICK, max_examples=300)


def backend(x, short=0, wider=0, writes=True):
    """Right by default. The options are the slips that the batches must show."""
    if writes:
        real = x.slot_mapping >= 0
        x.kv_cache.flatten(1, 2)[:, x.slot_mapping[real]] = torch.stack([x.key, x.value])[:, real]
    for table, length, start, stop in zip(
        x.block_table, x.seq_lens, x.query_start_loc, x.query_start_loc[1:], strict=False
    ):
        for row in range(start, stop):
            end = int(length - stop + row + 1)
            keys = slice(max(end - x.batch.window - wider, 0) if x.batch.window else 0, end - short)
            k, v = (
                x.kv_cache[:, table]
                .flatten(1, 2)[:, keys]
                .float()
                .repeat_interleave(x.query.shape[1] // x.key.shape[1], 2)
            )
            x.output[row] = (((k * x.query[row]).sum(2) * x.batch.scale).softmax(0)[..., None] * v).sum(0)
    return x.output


@pytest.mark.parametrize("batch", BATCHES, ids=str)
def test_a_right_backend_passes_and_each_slip_fails(batch):
    batch.inputs().check(backend(batch.inputs()))
    for slip in ({"short": 1}, {"writes": False}, *([{"wider": 1}] if batch.window else [])):
        with pytest.raises(AssertionError, match=f"{batch}: .* rows are wrong"):
            batch.inputs().check(backend(batch.inputs(), **slip))


@QUICK
@given(batches(block_size=4, head_size=8, dtype="float32"))
def test_any_batch_is_consistent(batch):
    x = batch.inputs()
    assert x.query[batch.num_tokens :].isnan().all() and x.kv_cache[:, 0].isnan().all()
    x.check(backend(x))


def test_batches_shrink():
    found = find(batches(), lambda batch: batch.kind == "prefill" and batch.padded_tokens > 0, settings=SEARCH)
    assert (found.query_lens, found.padded_tokens, found.window) == ((1,), 1, None)
    assert {batch.kind for batch in BATCHES} == {"prefill", "decode", "chunked", "mixed", "speculative"}


def test_metadata_for_an_engines_own_class():
    @dataclasses.dataclass
    class Own:
        query_start_loc_cpu: torch.Tensor
        num_computed_tokens_cpu: torch.Tensor
        state: str

    metadata = Batch((1, 3), (9, 0), padded_requests=1).inputs().common_attn_metadata(Own, state="mixed")
    assert (metadata.query_start_loc_cpu.tolist(), metadata.num_computed_tokens_cpu.tolist()) == (
        [0, 1, 4, 4],
        [9, 0, 0],
    )


def test_an_impossible_batch():
    with pytest.raises(ValueError, match="as many cached_lens"):
        Batch((1, 2), (3,))


def test_bucket_settings_find_an_empty_range():
    def is_empty(given):
        return given.min >= given.step and not any(n % given.step == 0 for n in range(given.min, given.max + 1))

    assert find(bucket_settings(), is_empty, settings=SEARCH).max <= 4


@pytest.mark.parametrize(
    ("options", "holds"),
    [
        ({"kinds": "decode"}, lambda batch: batch.kind == "decode"),
        ({"query_lens": (3, 4)}, lambda batch: batch.query_lens == (3, 4)),
        ({"cached_lens": (5, 6, 0)}, lambda batch: batch.cached_lens == (5, 6, 0)),
        ({"block_size": 1}, lambda batch: batch.block_size == 1),
        ({"max_requests": 1}, lambda batch: len(batch.query_lens) == 1),
    ],
)
def test_each_option_of_batches_is_kept_to(options, holds):
    @QUICK
    @given(batches(**options))
    def check(batch):
        assert holds(batch)

    check()


def test_padding_requests_may_share_the_padding_rows():
    x = Batch((1, 4), (20, 0), padded_tokens=5, padded_requests=2, requests_take_padding=True).inputs()
    assert x.query_start_loc.tolist() == [0, 1, 5, 7, 10]
    assert x.common_attn_metadata().num_actual_tokens == len(x.query) == 10
    with pytest.raises(ValueError, match="at least as many padded_tokens"):
        Batch((1,), padded_requests=1, requests_take_padding=True)


def test_the_packed_cache_has_the_halves_side_by_side():
    x = Batch((1,), (9,), poison=0.0).inputs()
    keys, values = x.packed_kv_cache.transpose(1, 2).split(64, dim=-1)
    assert keys.equal(x.key_cache) and values.equal(x.value_cache)

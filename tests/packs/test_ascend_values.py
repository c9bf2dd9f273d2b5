"""Rules on what a shape does not show: a mask's marks, a storage format, an earlier table, and picked keys."""

import math
import sys
import types
import warnings

import pytest
import torch

from shapecheck import ContractViolation, guard, stand_ins
from shapecheck.core.base import counts, settings
from tests.packs.calls import call, found, ints, judge, t
from tests.standins.oracle import int32, noise, paged

CAUSAL = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


@pytest.fixture
def npu():
    with stand_ins("torch_npu"):
        yield sys.modules["torch_npu"]


def verdicts(function, *args, **kwargs):
    """The rules that a live call breaks, and those that it skips."""
    with counts.discarded() as counted, warnings.catch_warnings(action="ignore"):
        function(*args, **kwargs)
        total = counts.Counts.of(counted.items())
    return set(total.violated), {rule for rule, _ in total.skipped}


def fused(npu, mask):
    q, options = noise(1, 3, 2, 64), {"num_heads": 2, "scale": 0.125, "input_layout": "BSND"}
    npu.npu_fused_infer_attention_score(q, q, q, atten_mask=mask, sparse_mode=3, **options)


def fusion(npu, mask):
    q, ends = noise(3, 2, 64), {"actual_seq_qlen": [3], "actual_seq_kvlen": [3]}
    npu.npu_fusion_attention(q, q, q, 2, "TND", atten_mask=mask, sparse_mode=3, **ends)


def ring(npu, mask, dtype=torch.bfloat16):
    q, rope = noise(3, 2, 128, dtype=dtype), noise(3, 2, 64, dtype=dtype)
    npu.atb.npu_ring_mla(q, rope, q, rope, q, mask[:512, :512].to(dtype), int32([3]), 2, 2, mask_type="mask_type_triu")


def prefix(npu, mask, dtype=torch.bfloat16):
    q, three = noise(3, 2, 64, dtype=dtype), int32([3])
    (cache, table), tile = paged([q]), mask[:128, :128].to(dtype)
    npu._npu_flash_attention_qlens(q, cache, cache, table, tile, three, three, 2, 2, 0.125, q.clone())


def flash(npu, mask, dtype):
    q = noise(3, 2, 64, dtype=dtype)
    npu._npu_flash_attention(q, q, q, mask[:3, :3].to(dtype), int32([3]), 0.125, 2, 2, q.clone())


def splitfuse(npu, mask, dtype):
    q, three = noise(3, 2, 64, dtype=dtype), int32([3])
    (cache, table), rows = paged([q]), mask[:3, :3].to(dtype)
    npu._npu_paged_attention_splitfuse(q, cache, cache, table, three, rows, three, 2, 2, 0.125, q.clone())


@pytest.mark.parametrize("kernel", [fused, fusion, ring, prefix])
@pytest.mark.parametrize(
    "spoil",
    [torch.logical_not, torch.zeros_like, torch.t, lambda mask: mask | mask.T.tril(-100), lambda mask: mask.triu(2)],
    ids=["inverted", "empty", "transposed", "with a window", "one key ahead"],
)
def test_a_tile_must_be_causal(npu, kernel, spoil):
    broken, skipped = verdicts(kernel, npu, CAUSAL)
    assert not broken and "mask-not-causal" not in skipped
    assert verdicts(kernel, npu, spoil(CAUSAL))[0] == {"mask-not-causal"}


def test_a_tile_may_have_leading_axes(npu):
    assert not verdicts(fused, npu, CAUSAL[None, None])[0]
    assert verdicts(fused, npu, ~CAUSAL[None])[0] == {"mask-not-causal"}


@pytest.mark.parametrize("kernel", [flash, ring, prefix, splitfuse])
def test_ones_hide_keys_only_from_a_bfloat16_prefill(npu, kernel):
    assert not verdicts(kernel, npu, torch.where(CAUSAL, -math.inf, 0), torch.half)[0]
    assert verdicts(kernel, npu, CAUSAL, torch.half)[0] == {"mask-mark-positive"}
    assert verdicts(kernel, npu, CAUSAL, torch.bfloat16)[0] == (
        {"mask-mark-positive"} if kernel is splitfuse else set()
    )


class OnDevice(torch.Tensor):
    is_cpu = False


def write(torch_npu, caches):
    rows = noise(1, 2, 32, dtype=torch.half)
    torch_npu._npu_reshape_and_cache(rows, rows, *caches, int32([0]))


def fractal_caches():
    return [torch.zeros(2, 4, 16, 16, dtype=torch.half).as_subclass(OnDevice) for _ in range(2)]


@pytest.mark.parametrize(
    ("values", "formats", "broken", "is_skipped"),
    [("all", (29, 29), False, False), ("all", (29, 2), True, False), ("host", (2, 2), False, True)],
)
def test_torch_npu_is_asked_for_the_storage_format(monkeypatch, values, formats, broken, is_skipped):
    caches, torch_npu = fractal_caches(), types.ModuleType("torch_npu")
    by_id = dict(zip(map(id, caches), formats, strict=True))
    torch_npu.get_npu_format = lambda tensor: by_id[id(tensor)]
    torch_npu._npu_reshape_and_cache = lambda key, value, key_cache, value_cache, slot_indices: None
    monkeypatch.setitem(sys.modules, "torch_npu", torch_npu)
    with settings.replaced(settings.Settings(values=values)), guard():
        violated, skipped = verdicts(write, torch_npu, caches)
    assert ("storage-not-nz" in violated, "storage-not-nz" in skipped) == (broken, is_skipped)


def test_the_stand_in_s_plain_format_is_no_evidence(npu):
    with settings.replaced(settings.Settings(values="all")):
        violated, skipped = verdicts(write, npu, fractal_caches())
    assert "storage-not-nz" in skipped - violated


def test_a_plain_cache_does_not_wait_for_a_storage_format(npu):
    assert "storage-not-nz" not in verdicts(write, npu, torch.zeros(2, 2, 16, 2, 32, dtype=torch.half))[1]


def table(rows=100, base=1e4, width=64, dtype=torch.half):
    angles = torch.arange(rows)[:, None] * base ** (-torch.arange(0, width, 2) / width)
    return torch.cat([angles.cos(), angles.sin()], 1).to(dtype)


def rotate(npu, cos_sin_cache, position=5):
    q, k = noise(1, 128, dtype=torch.half), noise(1, 128, dtype=torch.half)
    npu._npu_rotary_embedding(torch.tensor([position]), q, k, 64, cos_sin_cache, True)


@pytest.mark.parametrize(
    ("later", "position", "is_broken"),
    [
        (table(), 99, False),
        (table(dtype=torch.bfloat16).float(), 5, False),
        (table(rows=50), 5, False),
        (table(rows=200), 99, False),
        (table(rows=200), 100, True),
        (table(base=1e6), 5, True),
        (table(width=32), 5, True),
    ],
)
def test_later_rotary_tables_must_agree_with_the_first(npu, later, position, is_broken):
    assert not verdicts(rotate, npu, table())[0]
    assert verdicts(rotate, npu, later, position)[0] == ({"rotary-table-replaced"} if is_broken else set())


def test_new_stand_ins_have_no_first_table():
    for base in (1e4, 1e6):
        with stand_ins("torch_npu"):
            assert not verdicts(rotate, sys.modules["torch_npu"], table(base=base))[0]


def test_neither_a_meta_table_nor_a_refused_one_is_the_first(npu):
    rows, position = torch.ones(1, 128, dtype=torch.half, device="meta"), torch.ones(1, dtype=torch.long, device="meta")
    npu._npu_rotary_embedding(position, rows, rows, 64, table(rows=16).to("meta"), True)
    with pytest.raises(ContractViolation, match="position-outside-table"):
        rotate(npu, table(rows=16), 99)
    assert not verdicts(rotate, npu, table(), 99)[0]
    assert verdicts(rotate, npu, table(base=1e6))[0] == {"rotary-table-replaced"}


def test_a_case_s_table_is_not_taken_for_the_first(npu):
    rows = t(1, 32, dtype="float16")
    given = {"positions": ints([1]), "query": rows, "key": rows, "head_size": 16, "is_neox_style": True}
    described = t(2, 16, dtype="float16", values=table(2, width=16).tolist())
    assert (
        "rotary-table-replaced"
        in judge(call("torch_npu._npu_rotary_embedding", given | {"cos_sin_cache": described})).skipped
    )
    assert not verdicts(rotate, npu, table())[0]


def sparse(*rows, keys=(6, 2), **options):
    """Two tokens of one request and one of another."""
    cache = t(4, 16, 1, 512)
    kwargs = {"query": t(3, 8, 512), "key": cache, "value": cache, "scale_value": 0.04}
    kwargs |= {"sparse_indices": t(3, 1, 3, dtype="int32", values=[[row] for row in rows])}
    kwargs |= {"actual_seq_lengths_query": ints([2, 3]), "actual_seq_lengths_kv": ints(list(keys))}
    kwargs |= {"block_table": ints([[0], [1]]), "layout_query": "TND", "layout_kv": "PA_BSND"}
    return call("torch.ops._C_ascend.npu_sparse_flash_attention", kwargs | options)


@pytest.mark.parametrize(
    ("given", "rules"),
    [
        (sparse([4, 0, -1], [5, 1, 2], [1, 0, -1]), ""),
        (sparse([4, 0, -1], [5, 1, 2], [1, 0, 99]), ""),
        (sparse([4, 0, -1], [5, 1, 2], [9, -1, 9], keys=(6, 0)), ""),
        (sparse([4, 0, -1], [6, 1, 2], [1, 0, -1]), "sparse-index-beyond-keys?"),
        (sparse([4, 0, -1], [5, 1, 2], [2, 0, -1]), "sparse-index-beyond-keys?"),
        (sparse([4, -1, 0], [5, 1, 2], [1, 0, -1]), "sparse-index-after-padding?"),
        (sparse([2, 0, -1], [0, 1, 2], [0, 7, 7], sparse_block_size=2), ""),
        (sparse([3, 0, -1], [0, 1, 2], [0, -1, -1], sparse_block_size=2), "sparse-index-beyond-keys?"),
    ],
)
def test_picked_keys(given, rules):
    assert found(given) == rules


def test_picked_keys_without_values_are_skipped():
    given = sparse([0] * 3, [0] * 3, [0] * 3, sparse_indices=t(3, 1, 3, dtype="int32"))
    assert set(judge(given).skipped) == {"sparse-index-beyond-keys", "sparse-index-after-padding"}

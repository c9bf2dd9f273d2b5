import inspect
import math

import pytest
import torch

from shapecheck.testing import BATCHES
from tests.helpers import broken
from tests.standins.oracle import attention, band, close, int32, noise, paged
from tests.standins.test_ascend_atb import turned


def test_dense_with_window_cap_and_slopes(flash):
    q, k, v, slopes = noise(2, 3, 4, 16), noise(2, 6, 2, 16), noise(2, 6, 2, 16), torch.rand(2, 4)
    out, lse, _ = flash.flash_attn_func(
        q, k, v, window_size=(2, 1), softcap=2.0, alibi_slopes=slopes, return_attn_probs=True
    )
    expected = attention(
        q[1], k[1], v[1], None, band(3, 6, 2, 1), 2.0, lambda row, key: -slopes[1] * abs(row + 3 - key)
    )
    close(out[1], expected[0])
    close(lse[1], expected[1].T, 1e-4)


def test_a_row_without_keys(flash):
    out, lse, _ = flash.flash_attn_func(
        noise(1, 3, 1, 8), noise(1, 2, 1, 8), noise(1, 2, 1, 8), causal=True, return_attn_probs=True
    )
    assert not out[0, 0].any() and lse[0, 0, 0] == math.inf and out[0, 1].any()


def test_packed_rows_past_the_offsets_are_nan(flash):
    q, k, offsets = noise(7, 4, 16), noise(7, 2, 16), int32([0, 2, 5])
    k[5:] = math.nan
    out = flash.flash_attn_varlen_func(q, k, k, offsets, offsets, torch.tensor(3), 3, causal=True)
    close(out[2:5], attention(q[2:5], k[2:5], k[2:5], sees=band(3, 3))[0])
    assert out[5:].isnan().all()


@pytest.mark.parametrize("is_paged", [False, True])
def test_appending_to_a_cache_with_rotary(flash, is_paged):
    q, k, v, held, angles = (
        noise(1, 2, 4, 16),
        noise(1, 2, 2, 16),
        noise(1, 2, 2, 16),
        noise(5, 2, 16),
        torch.randn(512, 8),
    )
    keys, table = paged([held], 256)
    values, where = keys.clone(), {"block_table": table} if is_paged else {"cache_batch_idx": int32([1])}
    rotary = angles.cos().bfloat16(), angles.sin().bfloat16()
    out = flash.flash_attn_with_kvcache(q, keys, values, k, v, *rotary, int32([5]), causal=True, **where)
    q, k = (turned(part[0], angles[5:7, None], True) for part in (q, k))
    close(out[0], attention(q, torch.cat([held, k]), torch.cat([held, v[0]]), sees=band(2, 7))[0], 3e-2)
    assert torch.equal(values[1, 5:7], v[0])


def test_signatures_are_the_real_ones(flash, vllm):
    assert list(inspect.signature(flash.flash_attn_varlen_func).parameters)[3:5] == ["cu_seqlens_q", "cu_seqlens_k"]
    assert list(inspect.signature(vllm.vllm_flash_attn.flash_attn_varlen_func).parameters)[3] == "max_seqlen_q"
    planner = inspect.signature(vllm.vllm_flash_attn.get_scheduler_metadata)
    assert planner.parameters["qkv_dtype"].default is torch.bfloat16


def test_dropout_is_refused(flash):
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash.flash_attn_func(*[noise(1, 2, 1, 8)] * 3, dropout_p=0.1)


def test_padding_round_trip(flash):
    from flash_attn.bert_padding import pad_input, unpad_input

    states, mask = noise(2, 3, 4), torch.tensor([[0, 1, 1], [1, 1, 1]])
    rows, places, offsets, longest, _ = unpad_input(states, mask)
    assert (offsets.tolist(), longest, offsets.dtype) == ([0, 2, 5], 3, torch.int32)
    assert torch.equal(pad_input(rows, places, 2, 3), states * mask[..., None])


def run(vllm, x, **options):
    one = torch.ones(())
    torch.ops._C_cache_ops.reshape_and_cache_flash(x.key, x.value, *x.kv_cache, x.slot_mapping, "auto", one, one)
    given = {"seqused_k": x.seq_lens, "block_table": x.block_table, "causal": True, "fa_version": 3} | options
    longest = max(x.batch.query_lens), x.query_start_loc, max(x.batch.seq_lens)
    return vllm.vllm_flash_attn.flash_attn_varlen_func(x.query, *x.kv_cache, *longest, **given)


@pytest.mark.parametrize("batch", BATCHES, ids=str)
def test_vllm_on_the_standard_batches(vllm, batch):
    x = batch.inputs()
    run(vllm, x, out=x.output.zero_(), window_size=[batch.window - 1, 0] if batch.window else None, mask_mod=None)
    x.check(x.output)
    assert x.output[x.query_start_loc[-1] :].isnan().all()


def test_cascade_halves_merge(vllm):
    x = next(batch for batch in BATCHES if batch.name == "shared-prefix-mixed").inputs()
    own = run(vllm, x, seqused_k=x.seq_lens - 128, block_table=x.block_table[:, 1:], return_softmax_lse=True)
    shared = vllm.vllm_flash_attn.flash_attn_varlen_func(
        x.query,
        *x.kv_cache,
        27,
        int32([0, 27]),
        128,
        seqused_k=int32([128]),
        block_table=x.block_table[:1],
        return_softmax_lse=True,
    )
    vllm._custom_ops.merge_attn_states(x.output, *shared, *own)
    x.check(x.output)


def test_a_part_without_keys_stays_out_of_a_merge(vllm):
    out, suffix, lse = noise(1, 1, 8), noise(1, 1, 8), torch.zeros(1, 1)
    torch.ops._C.merge_attn_states(out, lse, suffix * math.nan, lse + math.inf, suffix, lse + 2)
    assert torch.equal(out, suffix) and lse.item() == 2


def test_a_plan_is_known_in_a_copy(vllm):
    x = next(batch for batch in BATCHES if batch.name == "decode-longest-first").inputs()

    def copied_plan(lengths):
        plan = vllm.vllm_flash_attn.get_scheduler_metadata(
            3, 1, 201, 4, 2, 64, lengths, cu_seqlens_q=x.query_start_loc, page_size=128, causal=True
        )
        return torch.zeros(99, dtype=torch.int32)[: len(plan)].copy_(plan)

    x.check(run(vllm, x, scheduler_metadata=copied_plan(x.seq_lens)))
    assert broken(run, vllm, x, scheduler_metadata=copied_plan(x.seq_lens - 1)) == ["plan-lengths-mismatch"]


def test_fp8(vllm):
    q, key, value = noise(1, 2, 16), noise(3, 1, 16), noise(3, 1, 16)
    caches, scale = torch.zeros(2, 1, 16, 1, 16, dtype=torch.uint8), torch.tensor(0.5)
    vllm._custom_ops.reshape_and_cache_flash(key, value, *caches, torch.arange(3), "fp8", scale, scale)
    caches, q = caches.view(torch.float8_e4m3fn), q.to(torch.float8_e4m3fn)
    descales = dict.fromkeys(["q_descale", "k_descale", "v_descale"], scale.expand(1, 1))
    out = vllm.vllm_flash_attn.flash_attn_varlen_func(
        q, *caches, 1, int32([0, 1]), 3, seqused_k=int32([3]), block_table=int32([[0]]), fa_version=3, **descales
    )
    close(out, attention(q.float() / 2, key, value)[0], 0.1)

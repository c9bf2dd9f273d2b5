"""The arithmetic of DeepSeek-V4.1's operators, beside transformers' model and loops over single tokens."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as model

from shapecheck import stand_ins
from tests.packs.test_ascend_compressed import BF16, FP8, ROUNDED, ints, offsets, table_for, tokens_of
from tests.packs.test_ascend_values import verdicts

PAGED = {"layout_q": "TND", "layout_kv": "PA_BBND"}
WINDOW = {"ori_mask_mode": 4, "ori_win_left": 127, "ori_win_right": 0}
UNPLANNED = ("cmp_kv", "cmp_block_table", "cmp_sparse_indices", "ori_sparse_indices")
COUNTS, LENGTHS = [3, 1, 0], [141, 1, 0]


@pytest.fixture
def ops():
    torch.manual_seed(0)
    with stand_ins("torch_npu", "vllm_ascend.vllm_ascend_C"), torch.no_grad():
        yield torch.ops._C_ascend


def test_an_earlier_layer_s_shares_collapse_the_streams(ops):
    config = SimpleNamespace(hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-6, rms_norm_eps=1e-6, hidden_size=64)
    layer, streams = model.DeepseekV4HyperConnection(config), torch.randn(1, 3, 4, 64, dtype=BF16)
    weights = layer.fn.normal_(std=0.1), layer.scale.normal_(), layer.base.normal_()
    x, post, comb, shares = ops.npu_hc_pre_v3(streams, *weights)
    assert_close((post, comb, x), layer(streams))
    assert_close(torch.einsum("bts,btsd->btd", shares, streams.float()).to(BF16), x)
    second_stream = torch.tensor([0.0, 1, 0, 0]).expand(1, 3, 4)
    assert_close(ops.npu_hc_pre_v3(streams, *weights, second_stream), (streams[:, :, 1], post, comb, shares))


def entry(cache, table, request, position):
    return cache[table[request, position // cache.shape[1]], position % cache.shape[1], 0].double()


def attended(query, keys, sinks):
    keys = torch.stack(keys)
    return torch.cat([query.double() @ keys.T * 0.04, sinks[:, None]], 1).softmax(1)[:, :-1] @ keys


def attention_call(ops, planning, **options):
    """The query, the window's cache and table, the sinks and the result."""
    q, sinks = torch.randn(4, 2, 512, dtype=BF16), torch.randn(2)
    cache, table = torch.randn(28, 16, 1, 512, dtype=BF16), table_for(3, 9)
    cache[0] = torch.nan
    shared = PAGED | {"cu_seqlens_q": offsets(COUNTS), "seqused_ori_kv": ints(*LENGTHS)}
    shared |= {name: value for name, value in options.items() if name not in UNPLANNED}
    metadata = ops.npu_sparse_flash_mla_metadata(2, 1, 512, **shared, **planning)
    given = shared | options | {"ori_kv": cache, "ori_block_table": table, "sinks": sinks, "metadata": metadata}
    return q, cache, table, sinks, ops.npu_sparse_flash_mla(q, softmax_scale=0.04, **given)[0]


@pytest.mark.parametrize(("ratio", "is_picked", "newest"), [(0, False, 0), (1, True, 0), (2, True, 5), (128, False, 0)])
def test_attention(ops, ratio, is_picked, newest):
    tokens, options = tokens_of(COUNTS, LENGTHS), WINDOW | {"cmp_ratio": ratio}
    compressed, compressed_table = torch.randn(28, 16, 1, 512, dtype=BF16), table_for(3, 9)
    visible = [list(range((position + 1) // ratio if ratio else 0)) for _, position in tokens]
    if ratio:
        options |= {"cmp_kv": compressed, "cmp_block_table": compressed_table, "cmp_mask_mode": 3}
        options |= {"seqused_cmp_kv": ints(*LENGTHS) // ratio, "cmp_residual_kv": ints(*LENGTHS) % ratio}
    if is_picked:
        visible = [places[::-1][:32] for places in visible]
        options["cmp_sparse_indices"] = ints(*[[(places + [-1] * 32)[:32]] for places in visible])
    if newest:
        options["ori_topk_length"] = ints([newest], [0], [newest], [newest])
    planning = {"has_cmp_kv": bool(ratio), "cmp_topk": 32 * is_picked}
    q, cache, table, sinks, out = attention_call(ops, planning, **options)
    for row, (request, position) in enumerate(tokens):
        window = range(position + 1)[-(newest if newest and row != 1 else 128) :]
        keys = [entry(cache, table, request, at) for at in window]
        keys += [entry(compressed, compressed_table, request, at) for at in visible[row]]
        assert_close(out[row], attended(q[row], keys, sinks), **ROUNDED)


def test_a_draft_attends_to_the_positions_that_it_names(ops):
    named, used = ints([[140, 20, 139]], [[20, -1, 33]], [[17, 18, 19]], [[0, 5, -1]]), ints([3], [3], [2], [2])
    options = WINDOW | {"ori_mask_mode": 0, "ori_sparse_indices": named, "ori_topk_length": used}
    q, cache, table, sinks, out = attention_call(ops, {"has_cmp_kv": False, "ori_topk": 3}, **options)
    for row, (request, places) in enumerate([(0, [140, 20, 139]), (0, [20, 33]), (0, [17, 18]), (1, [0])]):
        keys = [entry(cache, table, request, at) for at in places]
        assert_close(out[row], attended(q[row], keys, sinks), **ROUNDED)


def test_a_consumer_picks_among_its_source_s_candidates(ops):
    counts, key_lengths, table = [2, 1, 1], [1203, 21, 1], table_for(3, 38)
    key, key_scale = torch.randint(-127, 128, (115, 16, 1, 128), dtype=torch.int8), torch.rand(115, 16, 1).half()
    batch = {"cu_seqlens_q": offsets(counts), "cmp_ratio": 2}
    batch |= {"seqused_k": ints(*key_lengths) // 2, "cmp_residual_k": ints(*key_lengths) % 2}

    def layer(metadata, **options):
        """Each token's scores, and the operator's results."""
        query, weights = torch.randint(-127, 128, (4, 32, 128), dtype=torch.int8), torch.randn(4, 32).half()
        scores = [
            [
                float(weights[row].double() @ (query[row].double() @ entry(key, table, request, at)).relu())
                * float(entry(key_scale, table, request, at))
                for at in range((position + 1) // 2)
            ]
            for row, (request, position) in enumerate(tokens_of(counts, key_lengths))
        ]
        given = batch | options | {"block_table": table, "metadata": metadata, "candidate_topk_blocks": 64}
        ones = torch.ones_like(weights)
        return scores, ops.npu_quant_lightning_indexer_v3(query, key, weights, ones, key_scale, 200, 2, **given)

    def highest(scores, places, count):
        return (sorted(places, key=lambda at: -scores[at]) + [-1] * count)[:count]

    metadata = ops.npu_quant_lightning_indexer_v2_metadata(32, 1, 128, 200, 2, **batch)
    scores, (picked, _, candidates, used) = layer(metadata, candidate_mode=1)
    assert used.tolist() == [[64], [64], [2], [0]]
    for row, own in enumerate(scores):
        assert picked[row, 0].tolist() == highest(own, range(len(own)), 200)
        blocks = [max(own[at : at + 8]) if at + 8 < len(own) else math.inf for at in range(0, len(own), 8)]
        assert candidates[row, 0].tolist() == highest(blocks, range(len(blocks)), 64)

    used[1] = 3
    batch_of_consumer = batch | {"candidate_block_length": used}
    metadata = ops.npu_quant_sparse_lightning_indexer_metadata(32, 1, 128, 200, 2, **batch_of_consumer)
    scores, (picked, *_) = layer(
        metadata, candidate_mode=2, candidate_topk_index=candidates, candidate_block_length=used
    )
    for row, own in enumerate(scores):
        kept = candidates[row, 0, : used[row]].tolist()
        assert picked[row, 0].tolist() == highest(own, [at for at in range(len(own)) if at // 8 in kept], 200)


FP4_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def packed(key, mode):
    """One key's bytes, a group and an element at a time."""
    codes, scales = [], []
    for group in key.float().split(32 if mode == "mxfp8_bf16" else 16):
        peak = float(group.abs().max())
        if mode == "mxfp8_bf16":
            scales.append(2.0 ** math.ceil(math.log2(max(peak, 1e-4) / 448)))
            codes += (group / scales[-1]).to(FP8).view(torch.uint8).tolist()
            continue
        scales.append(2.0 ** (math.frexp(peak)[1] - 3) if peak else 0.0)
        sizes = [abs(value) / scales[-1] if peak else 0 for value in group.tolist()]
        nearest = [min(range(8), key=lambda code: (abs(FP4_MAGNITUDES[code] - size), code % 2)) for size in sizes]
        nibbles = [code + 8 * (value < 0) for code, value in zip(nearest, group.tolist(), strict=True)]
        codes += [low + 16 * high for low, high in zip(nibbles[::2], nibbles[1::2], strict=True)]
    return codes + torch.tensor(scales, dtype=BF16).view(torch.uint8).tolist()


@pytest.mark.parametrize(
    ("mode", "group", "dtype", "width"), [("mxfp8_bf16", 32, FP8, 544), ("mxfp4_bf16", 16, torch.uint8, 320)]
)
@pytest.mark.parametrize("is_paged", [False, True])
def test_packed_cache_writes(ops, mode, group, dtype, width, is_paged):
    x, memory = torch.randn(4, 512, dtype=BF16), torch.full((3, 4 * width + 64 * is_paged), 7, dtype=torch.uint8)
    x[0, :32] = 0
    expected = memory.clone()
    expected[1, width : 2 * width] = torch.tensor(packed(x[0], mode))
    expected[2, 3 * width : 4 * width] = torch.tensor(packed(x[2], mode))
    cache = memory[:, : 4 * width].unflatten(1, (4, 1, width)) if is_paged else memory.view(12, width)
    options = {"quant_group_size": group, "quant_mode": mode}
    assert verdicts(ops.kv_compress_epilog_v2, cache.view(dtype), x, ints(5, -1, 11, 12), **options)[0] == {
        "slot-dropped"
    }
    assert torch.equal(memory, expected)

"""The arithmetic of DeepSeek-V4's operators, beside transformers' model and loops over single tokens."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as model

from shapecheck import ContractWarning, stand_ins

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
ROUNDED = {"atol": 0.03, "rtol": 0.02, "check_dtype": False}
PAGED = {"layout_q": "TND", "layout_kv": "PA_ND"}


@pytest.fixture
def ops():
    torch.manual_seed(0)
    with stand_ins("torch_npu", "vllm_ascend.vllm_ascend_C"), torch.no_grad():
        yield torch.ops._C_ascend


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def offsets(counts):
    return ints(0, *itertools.accumulate(counts))


def table_for(requests, columns):
    """Shuffled, and without block 0."""
    return torch.randperm(requests * columns, dtype=torch.int32).view(requests, columns) + 1


def angles(positions):
    turns = torch.rand(positions, 32).repeat_interleave(2, 1) * 6
    return turns.cos(), turns.sin()


def tokens_of(counts, key_lengths):
    """The request and the position of each row."""
    pairs = enumerate(zip(counts, key_lengths, strict=True))
    return [(request, position) for request, (count, length) in pairs for position in range(length - count, length)]


@pytest.mark.parametrize("negate_sin", [False, True])
def test_partial_rotary(ops, negate_sin):
    x, (cos, sin) = torch.randn(5, 4, 128, dtype=BF16), angles(5)
    expected = model.apply_rotary_pos_emb(x, cos, -sin if negate_sin else sin)
    ops.inplace_partial_rotary_mul(
        x[:, None], cos.view(5, 1, 1, 64), sin.view(5, 1, 1, 64), "interleave", [64, 128], negate_sin
    )
    assert_close(x, expected)


def test_hyper_connections(ops):
    config = SimpleNamespace(hc_mult=4, hc_sinkhorn_iters=3, hc_eps=1e-3, rms_norm_eps=0.1, hidden_size=4096)
    layer, streams = model.DeepseekV4HyperConnection(config), torch.randn(1, 3, 4, 4096, dtype=BF16)
    weights = layer.fn.normal_(std=0.01), layer.scale.normal_(), layer.base.normal_()
    x, post, comb = ops.npu_hc_pre_v2(streams, *weights, 4, 3, 0.1, 1e-3)
    assert_close((post, comb, x), layer(streams))
    expected = torch.einsum("btj,btd->btjd", post, x.float()) + torch.einsum("btij,btid->btjd", comb, streams.float())
    assert_close(ops.npu_hc_post(x, streams, post, comb), expected.to(BF16))


def test_compressor_metadata(ops):
    (cos, sin), table = angles(64), ints([5, 6, 7], [8, -1, 9], [0, 0, 0])
    given = cos, sin, offsets([7, 9, 4]), ints(6, 3, 0), table, 2
    got_cos, got_sin, slots = ops.compressor_metadata(*given, 1, 4, 7, 2)
    assert slots.tolist() == [11, 12, 16, 17, -1, -1, -1]
    assert_close(got_cos[:, 0, 0], torch.cat([cos[[4, 8, 0, 4]], torch.ones(3, 64)]))
    assert_close(got_sin[:, 0, 0], torch.cat([sin[[4, 8, 0, 4]], torch.zeros(3, 64)]))
    buffers = torch.empty(7, 1, 1, 64), torch.empty(7, 1, 1, 64), torch.empty(7, 2, dtype=torch.int32)
    ops.compressor_metadata_out(*given, 2, 4, 2, *buffers)
    assert buffers[2].tolist() == [[5, 1], [6, 0], [8, 0], [8, 1], [-1, 1], [-1, 1], [-1, 1]]
    assert_close(buffers[:2], (got_cos, got_sin))


@pytest.mark.parametrize(
    ("ratio", "coff", "steps"),
    [
        (4, 2, [(3, 9), (1, 0), (1, 1), (9, 2), (2, 4)]),
        (4, 2, [(2, 4), (14, 4), (0, 8)]),
        (128, 1, [(100, 256), (27, 0), (1, 0), (128, 0)]),
    ],
)
def test_a_compressor_in_steps_gives_the_keys_of_the_whole_text(ops, ratio, coff, steps):
    length, width = sum(step[0] for step in steps), coff * 128
    texts, (cos, sin), norm = torch.randn(2, length, 1024, dtype=BF16), angles(length), torch.randn(128, dtype=BF16)
    (wkv, wgate), ape = torch.randn(2, width, 1024, dtype=BF16) / 32, torch.randn(ratio, width)
    table = table_for(2, length // 8)
    state = torch.full((table.numel() + 1, 9, 2 * width), torch.nan)[:, :8]
    starts, got = ints(0, 0), torch.zeros(2 * length // ratio, 128)
    for counts in steps:
        x = torch.cat([text[start : start + count] for text, start, count in zip(texts, starts, counts, strict=True)])
        batch, rows = offsets(counts), min(len(x), len(x) // ratio + 2)
        own = ops.compressor_metadata(cos, sin, batch, starts, ints([0], [1]), length // ratio, 1, ratio, rows, 2)
        turns, slots = (own[1].view(rows, 64), own[0].view(rows, 64)), own[2]
        keys = ops.compressor(
            x, wkv, wgate, state, ape, norm, *turns, table, batch, None, starts, 64, ratio, coff, 0.01, 2, 1
        )
        assert keys[slots < 0].isnan().all()
        got[slots[slots >= 0]] = keys[slots >= 0].float()
        starts = starts + ints(*counts)
    projections = (F.linear(texts.float(), weight.float()) for weight in (wkv, wgate))
    seen = torch.arange(length + 1).expand(2, -1)
    pooled, positions, *_ = model.compress_kv(*projections, ape, seen, overlap_groups=coff - 1)
    normed = F.rms_norm(pooled, [128], norm.float(), 0.01)
    assert_close(
        got, model.apply_rotary_pos_emb(normed[:, None], cos[positions], sin[positions]).view_as(got), **ROUNDED
    )
    assert state[0].isnan().all()


@pytest.mark.parametrize(("kind", "scale_kind"), [(torch.int8, torch.float16), (FP8, torch.float32)])
def test_indexer(ops, kind, scale_kind):
    counts, key_lengths, table = [70, 0, 2, 1], [70, 9, 120, 0], table_for(4, 2)
    query, key = (torch.randn(73, 64, 128) * 9).to(kind), (torch.randn(9, 16, 1, 128) * 9).to(kind)
    weights, query_scale, key_scale = (torch.randn(*shape, dtype=scale_kind) for shape in [(73, 64)] * 2 + [(9, 16, 1)])
    query_scale, key_scale = query_scale.abs(), key_scale.abs()
    batch = {"actual_seq_lengths_query": offsets(counts)[1:], "actual_seq_lengths_key": ints(*key_lengths)}
    batch |= {"layout_query": "TND", "layout_key": "PA_BSND", "sparse_count": 8, "cmp_ratio": 4}
    plan = ops.npu_vllm_quant_lightning_indexer_metadata(64, 1, 128, 0, 0, **batch)
    got, _ = ops.npu_vllm_quant_lightning_indexer(
        query, key, weights, query_scale, key_scale, block_table=table, metadata=plan, **batch
    )
    keys = (key.double() * key_scale[..., None])[table].view(4, 32, 128)
    for row, (request, position) in enumerate(tokens_of(counts, key_lengths)):
        logits = keys[request, : (position + 1) // 4] @ (query[row].double() * query_scale[row, :, None]).T
        best = (logits.relu() * weights[row]).sum(1).argsort(descending=True).tolist()
        assert got[row, 0].tolist() == (best + [-1] * 8)[:8]

    batch = {"cu_seqlens_q": offsets(counts), "topk": 8, "quant_mode": 1 if kind == FP8 else 2, "cmp_ratio": 4}
    batch |= {"seqused_k": ints(*key_lengths) // 4, "cmp_residual_k": ints(*key_lengths) % 4}
    plan = ops.npu_quant_lightning_indexer_v2_metadata(64, 1, 128, **batch)
    later, _ = ops.npu_quant_lightning_indexer_v2(
        query, key, weights, query_scale, key_scale, block_table=table, metadata=plan, **batch
    )
    assert later.equal(got)


def attended(query, keys, sinks):
    module = SimpleNamespace(num_key_value_groups=len(query), sinks=sinks, training=False)
    keys = keys.float()[None, None]
    return model.eager_attention_forward(module, query.float()[None, :, None], keys, keys, None, 0.05)[0][0, 0]


def quantised(ops, keys):
    cache = torch.full((*keys.shape[:3], 640), torch.nan).to(FP8)
    rows = keys.view(-1, 512)
    ops.kv_compress_epilog(cache.view(-1, 1, 640), rows, torch.arange(len(rows)), 64, 2, True, 1)
    return cache


def unpacked(cache):
    raw = cache.view(torch.uint8)
    scales = raw[..., 576:583].view(torch.float8_e8m0fnu).float().repeat_interleave(64, -1)
    return torch.cat([cache[..., 128:576].float() * scales, raw[..., :128].view(BF16)], -1)


@pytest.mark.parametrize("is_quantised", [False, True])
@pytest.mark.parametrize("mode", ["window", "slots", "all", "picked"])
def test_attention(ops, mode, is_quantised):
    counts, key_lengths, heads = [11, 0, 2, 1], [11, 5, 60, 0], 64 if is_quantised else 4
    tokens, sinks = tokens_of(counts, key_lengths), torch.randn(heads)
    q, (near, far) = torch.randn(15, heads, 512, dtype=BF16), torch.randn(2, 17, 16, 1, 512, dtype=BF16)
    near_table, far_table = table_for(4, 4), table_for(4, 1)
    picked, slots = torch.full((15, 1, 512), -1).int(), torch.full((15, 1, 128), -1).int()
    slots[:, 0, :5] = torch.randint(17 * 16, (15, 5))
    slots[:, 0, 3] = -1
    for row, (_, position) in enumerate(tokens):
        picked[row, 0, : (position + 1) // 4] = torch.randint(max((position + 1) // 4, 1), [(position + 1) // 4])
    plan, attend, given = ops.npu_sparse_attn_sharedkv_metadata, ops.npu_sparse_attn_sharedkv, {}
    batch = PAGED | {
        "cu_seqlens_q": offsets(counts),
        "seqused_kv": ints(*key_lengths),
        "ori_win_left": 6,
        "cmp_ratio": 4,
    }
    caches = near, far
    if is_quantised:
        plan, attend = ops.npu_kv_quant_sparse_attn_sharedkv_metadata, ops.npu_kv_quant_sparse_attn_sharedkv
        batch |= {"kv_quant_mode": 1, "tile_size": 64, "rope_head_dim": 64}
        caches = quantised(ops, near), quantised(ops, far)
        near, far = map(unpacked, caches)
    if mode in ("all", "picked"):
        given = {"cmp_kv": caches[1], "cmp_block_table": far_table}
    given |= {"slots": {"ori_sparse_indices": slots}, "picked": {"cmp_sparse_indices": picked}}.get(mode, {})
    given["metadata"] = plan(heads, 1, 512, has_cmp_kv="cmp_kv" in given, cmp_topk=512 * (mode == "picked"), **batch)
    got, _ = attend(q, ori_kv=caches[0], ori_block_table=near_table, sinks=sinks, softmax_scale=0.05, **given, **batch)
    for row, (request, position) in enumerate(tokens[:-1]):
        keys = near[near_table[request]].view(-1, 512)[max(position - 6, 0) : position + 1]
        earlier = far[far_table[request]].view(-1, 512)[: (position + 1) // 4]
        if mode == "slots":
            keys = near.view(-1, 512)[slots[row, 0, :3]]
        elif mode != "window":
            keys = torch.cat([keys, earlier[picked[row, 0, : len(earlier)]] if mode == "picked" else earlier])
        assert_close(got[row], attended(q[row], keys, sinks), **ROUNDED)
    assert (got[13] == 0).all()
    assert got[14].isnan().all()


def test_the_kv_epilog_keeps_each_group_to_8_bits(ops):
    x = (torch.randn(3, 8, 64) * 10 ** torch.linspace(-2, 3, 8)[:, None]).view(3, 512).to(BF16)
    cache = torch.zeros(4, 1, 640, dtype=FP8)
    ops.kv_compress_epilog(cache, x, ints(2, -1, 0), 64, 2, True, 1)
    got = unpacked(cache)[[2, 0], 0]
    assert_close(got[:, :448], x[[0, 2], :448].float(), rtol=2**-4, atol=1e-2)
    assert_close(got[:, 448:], x[[0, 2], 448:].float(), rtol=0, atol=0)
    assert cache[2, 0, 128:576].float().view(7, 64).abs().amax(1).min() >= 224
    assert not cache.view(torch.uint8)[[1, 3]].any()


def test_the_indexer_epilog_puts_scales_after_a_block_of_keys(ops):
    x, pages = torch.randn(3, 128, dtype=BF16), torch.zeros(2, 600, dtype=torch.uint8)
    ops.indexer_compress_epilog_v2(pages[:, :528].view(2, 4, 1, 132), x, ints(6, -1, 1))
    keys, scales = pages[:, :512].view(FP8).float().view(8, 128), pages[:, 512:528].view(torch.float32).reshape(8, 1)
    expected = torch.zeros(8, 128).index_copy(0, torch.tensor([6, 1]), x[[0, 2]].float())
    assert_close(keys * scales, expected, rtol=2**-4, atol=1e-4)
    assert_close(scales[:, 0], expected.abs().amax(1) / 448)


def test_a_replayed_graph_follows_the_lengths_and_wants_their_plan(ops):
    (cos, sin), starts, key_lengths, table = angles(64), ints(0), ints(1), ints([1])
    query, key = torch.ones(1, 64, 128, dtype=torch.int8), torch.ones(2, 16, 1, 128, dtype=torch.int8)
    weights, key_scale, plan = torch.ones(1, 64).half(), torch.arange(32).view(2, 16, 1).half(), ints(*[0] * 1024)
    batch = {"actual_seq_lengths_query": ints(1), "actual_seq_lengths_key": key_lengths, "cmp_ratio": 4}
    batch |= {"layout_query": "TND", "layout_key": "PA_BSND", "sparse_count": 3}
    with torch.npu.graph(graph := torch.npu.NPUGraph()):
        *_, slots = ops.compressor_metadata(cos, sin, ints(0, 1), starts, table, 16, 1, 4, 1, 1)
        picked, _ = ops.npu_vllm_quant_lightning_indexer(
            query, key, weights, weights, key_scale, block_table=table, metadata=plan, **batch
        )
    starts[0], key_lengths[0] = 7, 8
    plan[:] = ops.npu_vllm_quant_lightning_indexer_metadata(64, 1, 128, 0, 0, **batch)
    graph.replay()
    assert (slots.tolist(), picked.tolist()) == ([17], [[[1, 0, -1]]])
    key_lengths[0] = 9
    with pytest.warns(ContractWarning, match="compressed-plan-keys"):
        graph.replay()

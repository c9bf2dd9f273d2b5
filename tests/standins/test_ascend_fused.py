import math

import pytest
import torch

from shapecheck import ContractWarning
from shapecheck.packs.ascend.attention.layouts import LAYOUTS
from tests.helpers import broken
from tests.standins.oracle import attention, band, close, noise, paged

CAUSAL = torch.ones(2048, 2048, dtype=torch.int8).triu(1)
HEADS = {"num_heads": 4, "num_key_value_heads": 2, "scale": 0.125}
FROM_BSND = {
    "BSH": lambda x: x.flatten(2),
    "BSND": lambda x: x,
    "BNSD": lambda x: x.transpose(1, 2),
    "NBSD": lambda x: x.permute(2, 0, 1, 3),
    "NSD": lambda x: x[0].transpose(0, 1),
    "TND": lambda x: x.flatten(0, 1),
    "NTD": lambda x: x.flatten(0, 1).transpose(0, 1),
}
CACHES = {
    "flat": lambda x: x.flatten(2),
    "by head": lambda x: x.transpose(1, 2).contiguous(),
    "fractal": lambda x: x.unflatten(3, (-1, 16)).permute(0, 2, 3, 1, 4).contiguous(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout(npu, layout):
    batch, given = 1 if layout == "NSD" else 2, layout.partition("_")[0]
    q, k, v = noise(batch, 3, 4, 64), noise(batch, 5, 2, 64), noise(batch, 5, 2, 64)
    lengths = {"actual_seq_lengths": [3, 6], "actual_seq_lengths_kv": [5, 10]} if "T" in given else {}
    tensors = [FROM_BSND[given](part).contiguous() for part in (q, k, v)]
    out, lse = npu.npu_fused_infer_attention_score(
        *tensors, atten_mask=CAUSAL, sparse_mode=3, input_layout=layout, softmax_lse_flag=True, **lengths, **HEADS
    )
    outs, sums = map(
        torch.stack, zip(*(attention(*own, sees=band(3, 5)) for own in zip(q, k, v, strict=True)), strict=True)
    )
    close(out, FROM_BSND[layout.rpartition("_")[2]](outs))
    close(lse, FROM_BSND["TND" if lengths else "BNSD"](sums[..., None]), 1e-4)


@pytest.mark.parametrize("form", CACHES)
@pytest.mark.parametrize("window", [math.inf, 3])
def test_paged(npu, form, window):
    q, keys, values = noise(6, 4, 64), [noise(n, 2, 64) for n in (130, 0, 7)], [noise(n, 2, 64) for n in (130, 0, 7)]
    (k, table), (v, _) = paged(keys), paged(values)
    mode = {"sparse_mode": 3} if window == math.inf else {"sparse_mode": 4, "pre_tokens": window, "next_tokens": 0}
    lengths = {"actual_seq_lengths": [4, 5, 6], "actual_seq_lengths_kv": torch.tensor([130, 0, 7])}
    out, lse = npu.npu_fused_infer_attention_score(
        q, CACHES[form](k), CACHES[form](v), atten_mask=CAUSAL, block_table=table, block_size=128, input_layout="TND",
        **lengths, **mode, **HEADS,
    )  # fmt: skip
    close(out[:4], attention(q[:4], keys[0], values[0], sees=band(4, 130, window))[0])
    close(out[5:], attention(q[5:], keys[2], values[2], sees=band(1, 7, window))[0])
    assert not out[4].any() and lse.shape == (0,)


def test_padded_rows_are_nan_and_padded_keys_stay_out(npu):
    q, k, v = noise(2, 4, 4, 64), noise(2, 6, 2, 64), noise(2, 6, 2, 64)
    k[1, 3:] = v[1, 3:] = math.nan
    lengths = {"actual_seq_lengths": [4, 2], "actual_seq_lengths_kv": [6, 3]}
    out, _ = npu.npu_fused_infer_attention_score(q, k, v, input_layout="BSND", **lengths, **HEADS)
    close(out[1, :2], attention(q[1, :2], k[1, :3], v[1, :3])[0])
    assert out[1, 2:].isnan().all() and out[0].isfinite().all()


@pytest.mark.parametrize(
    ("rows", "shape"), [(3, (3, 5)), (3, (2, 1, 3, 5)), (3, (1, 3, 5)), (1, (2, 5)), (1, (2, 1, 1, 5))]
)
def test_a_whole_mask(npu, rows, shape):
    q, k, v, mask = noise(2, rows, 4, 64), noise(2, 5, 2, 64), noise(2, 5, 2, 64), torch.rand(shape) < 0.3
    mask[..., 4], k[:, 4], v[:, 4] = True, math.nan, math.nan
    out, _ = npu.npu_fused_infer_attention_score(q, k, v, atten_mask=mask, input_layout="BSND", **HEADS)
    own = mask.view(-1, rows, 5)[-1]
    close(out[1], attention(q[1], k[1], v[1], sees=lambda row, key: not own[row, key])[0])


def test_top_left_causal(npu):
    q, k, v = noise(1, 3, 4, 64), noise(1, 5, 2, 64), noise(1, 5, 2, 64)
    out, _ = npu.npu_fused_infer_attention_score(
        q, k, v, atten_mask=CAUSAL, sparse_mode=2, input_layout="BSND", **HEADS
    )
    close(out[0], attention(q[0], k[0], v[0], sees=band(3, 3))[0])


def test_a_mask_the_wrong_way_round_is_not_taken_as_causal(npu):
    q, k, v = noise(1, 3, 4, 64), noise(1, 3, 2, 64), noise(1, 3, 2, 64)
    with pytest.warns(ContractWarning, match="mask-not-causal"), pytest.warns(ContractWarning, match="is not triu"):
        out, _ = npu.npu_fused_infer_attention_score(
            q, k, v, atten_mask=1 - CAUSAL, sparse_mode=3, input_layout="BSND", **HEADS
        )
    close(out[0], attention(q[0], k[0], v[0], sees=lambda row, key: key > row)[0])


def test_latent_attention_into_given_buffers(npu):
    q, rope, latent, key_rope = noise(2, 2, 512), noise(2, 2, 64), [noise(9, 1, 512)], [noise(9, 1, 64)]
    (k, table), (k_rope, _) = paged(latent), paged(key_rope)
    buffers = [torch.empty(2, 2, 512, dtype=q.dtype), torch.zeros(1)]
    returned = npu.npu_fused_infer_attention_score_v2.out(
        q, k.flatten(2), k.flatten(2), query_rope=rope, key_rope=k_rope.flatten(2), atten_mask=CAUSAL, sparse_mode=3,
        actual_seq_qlen=[2], actual_seq_kvlen=[9], block_table=table, block_size=128, input_layout="TND_NTD",
        num_query_heads=2, num_key_value_heads=1, softmax_scale=0.04, out=buffers,
    )  # fmt: skip
    whole = attention(torch.cat([q, rope], 2), torch.cat([*latent, *key_rope], 2), *latent, 0.04, band(2, 9))
    close(buffers[0], whole[0].transpose(0, 1))
    assert returned[0] is buffers[0]


def test_sinks(npu):
    q, k, v, sinks = noise(3, 4, 64), noise(3, 2, 64), noise(3, 2, 64), noise(4)
    out, _ = npu.npu_fused_infer_attention_score_v2(
        q, k, v, actual_seq_qlen=[3], actual_seq_kvlen=[3], input_layout="TND", learnable_sink=sinks,
        num_query_heads=4, num_key_value_heads=2, softmax_scale=0.125,
    )  # fmt: skip
    close(out, attention(q, k, v, sinks=sinks)[0])


def test_decode_kernels(npu):
    q, keys = noise(2, 1, 4, 64), [noise(130, 2, 64), noise(5, 2, 64)]
    cache, table = paged(keys)
    given = {"block_table": table, "block_size": 128, "num_heads": 4, "num_key_value_heads": 2}
    tensors = q.flatten(2), cache.flatten(2), cache.flatten(2)
    out = npu.npu_incre_flash_attention(*tensors, actual_seq_lengths=[130, 5], scale_value=0.125, **given)
    close(out[0], attention(q[0], keys[0], keys[0])[0].flatten(1))
    out, _ = npu.npu_fused_infer_attention_score(
        *tensors, actual_seq_lengths_kv=[130, 5], scale=0.125, pre_tokens=3, **given
    )
    close(out[0], attention(q[0], keys[0], keys[0], sees=band(1, 130, 3))[0].flatten(1))


def test_the_training_kernel(npu):
    q, k, v = noise(7, 4, 64), noise(7, 2, 64), noise(7, 2, 64)
    lengths = {"actual_seq_qlen": [2, 5, 0], "actual_seq_kvlen": [2, 5, 0]}
    out, maxima, sums, *_ = npu.npu_fusion_attention(
        q, k, v, 4, "TND", atten_mask=CAUSAL.bool(), sparse_mode=3, scale=0.125, softmax_layout="TND", **lengths
    )
    expected, lse = attention(q[2:5], k[2:5], v[2:5], sees=band(3, 3))
    close(out[2:5], expected)
    close((maxima + sums.log())[2:5, :, 0], lse, 1e-4)
    assert out[5:].isnan().all()
    out = npu.npu_fusion_attention(*(part[:, None].flatten(2) for part in (q, k, v)), 4, "SBH", scale=0.125)[0]
    close(out[:, 0], attention(q, k, v)[0].flatten(1))


def test_the_contract_comes_first(npu):
    q, k = noise(5, 4, 64), noise(8, 2, 64)
    given = {"actual_seq_lengths": [5], "actual_seq_lengths_kv": [5], "input_layout": "TND", **HEADS}
    assert broken(npu.npu_fused_infer_attention_score, q, k, k, **given) == ["kv-length-mismatch"]
    assert broken(torch.ops.npu.npu_fused_infer_attention_score.default, q, k, k, **given) == ["kv-length-mismatch"]


@pytest.mark.parametrize("name", ["pse_shift", "antiquant_scale", "kv_padding_size", "key_shared_prefix"])
def test_what_is_not_modelled_says_so(npu, name):
    q, k = noise(1, 1, 256), noise(1, 8, 128)
    given = {
        "pse_shift": {"pse_shift": noise(1, HEADS["num_heads"], 1, 8)},
        "antiquant_scale": {"antiquant_scale": noise(2)},
        "kv_padding_size": {"kv_padding_size": torch.tensor([0])},
        "key_shared_prefix": {"key_shared_prefix": k, "value_shared_prefix": k},
    }
    with pytest.raises(
        NotImplementedError, match=f"{name} of torch_npu.npu_fused_infer_attention_score is not modelled"
    ):
        npu.npu_fused_infer_attention_score(q, k, k, **given[name], **HEADS)


def test_only_the_overload_takes_buffers(npu):
    q, k = noise(1, 1, 256), noise(1, 8, 128)
    with pytest.raises(TypeError, match="out"):
        npu.npu_fused_infer_attention_score(q, k, k, out=[q, q], **HEADS)

import math

import pytest
import torch

from tests.standins.oracle import attention, band, close, int32, noise, paged


def fractal(cache):
    return cache.flatten(2).unflatten(2, (-1, 16)).transpose(1, 2).contiguous()


@pytest.mark.parametrize("form", [torch.clone, fractal])
def test_paged_attention(npu, form):
    q, keys = noise(3, 4, 64, dtype=torch.half), [noise(n, 2, 64, dtype=torch.half) for n in (129, 3)]
    (cache, table), out = paged(keys), torch.zeros_like(q)
    npu._npu_paged_attention(q, form(cache), form(cache), 2, 4, 0.125, table, int32([129, 3]), out)
    close(out[1:2], attention(q[1:2], keys[1], keys[1])[0])
    assert out[2].isnan().all()


@pytest.mark.parametrize(("dtype", "mark"), [(torch.bfloat16, 1), (torch.half, -math.inf)])
def test_flash_attention(npu, dtype, mark):
    q, k, v = (noise(6, heads, 64, dtype=dtype) for heads in (4, 2, 2))
    mask, out = torch.full((3, 3), mark, dtype=dtype).triu(1), torch.zeros_like(q)
    npu._npu_flash_attention(q, k, v, mask, int32([2, 3]), 0.125, 4, 2, out)
    close(out[2:5], attention(q[2:5], k[2:5], v[2:5], sees=band(3, 3))[0])
    assert out[5].isnan().all()
    mask[2, 0] = mark
    npu._npu_flash_attention(q, k, v, mask, int32([2, 3]), 0.125, 4, 2, out)
    close(out[2:5], attention(q[2:5], k[2:5], v[2:5], sees=band(3, 3, left=1))[0])


def test_chunked_prefill(npu):
    q, keys = noise(5, 4, 64), [noise(130, 2, 64), noise(3, 2, 64)]
    (cache, table), new, total = paged(keys), int32([2, 3]), int32([130, 3])
    expected = torch.cat(
        [attention(own, k, k, sees=band(len(own), len(k)))[0] for own, k in zip(q.split([2, 3]), keys, strict=True)]
    )
    marks, out = torch.ones(130, 130, dtype=q.dtype).triu(1), torch.zeros_like(q)
    npu._npu_paged_attention_splitfuse(
        q, cache, cache, table, total, marks[[128, 129, 0, 1, 2]] * -1e4, new, 2, 4, 0.125, out
    )
    close(out, expected)
    npu._npu_flash_attention_qlens(q, cache, cache, table, marks[:128, :128], new, total, 2, 4, 0.125, out.zero_())
    close(out, expected)


def test_chunked_prefill_with_one_tile_for_any_length(npu):
    q, keys = noise(5, 4, 64, dtype=torch.half), [noise(n, 2, 64, dtype=torch.half) for n in (2100, 3)]
    (cache, table), out = paged(keys), torch.zeros_like(q)
    cache, tile = fractal(cache), torch.full((2048, 2048), -1e4, dtype=q.dtype).triu(1)
    npu._npu_paged_attention_splitfuse_v2(
        q, cache, cache, table, int32([2100, 3]), tile, int32([2, 3]), 2, 4, 0.125, mask_type=5, out=out
    )
    for rows, own, k in zip(out.split([2, 3]), q.split([2, 3]), keys, strict=True):
        close(rows, attention(own, k, k, sees=band(len(own), len(k)))[0])


def test_a_causal_ring_step_starts_at_the_first_key(npu):
    q, k, v = noise(3, 2, 192), noise(7, 2, 192), noise(7, 2, 128)
    parts, mask = (*q.split([128, 64], 2), *k.split([128, 64], 2), v), torch.ones(512, 512, dtype=q.dtype).triu(1)
    out, _ = npu.atb.npu_ring_mla(*parts, mask, int32([[3], [7]]), 2, 2, qk_scale=0.07, mask_type="mask_type_triu")
    close(out, attention(q, k[:3], v[:3], 0.07, band(3, 3))[0])


def test_ring_steps_add_up(npu):
    q, k, v = noise(5, 2, 192), noise(9, 2, 192), noise(9, 2, 128)
    mask = torch.ones(512, 512, dtype=q.dtype).triu(1)

    def step(keys, lengths, **options):
        parts = (*q.split([128, 64], 2), *k[keys].split([128, 64], 2), v[keys])
        return npu.atb.npu_ring_mla(*parts, mask, int32(lengths), 2, 2, qk_scale=0.07, **options)

    out, lse = step(slice(4, 9), [3, 2], mask_type="mask_type_triu")
    earlier = {"pre_out": out, "prev_lse": lse, "output": out, "softmax_lse": lse}
    step(slice(0, 4), [[3, 2], [4, 0]], calc_type="calc_type_default", **earlier)
    first, second = attention(q[:3], k[:7], v[:7], 0.07, band(3, 7)), attention(q[3:], k[7:], v[7:], 0.07, band(2, 2))
    close(out, torch.cat([first[0], second[0]]))
    close(lse, torch.cat([first[1], second[1]]).T, 1e-4)


@pytest.mark.parametrize("form", [torch.clone, fractal])
@pytest.mark.parametrize("kernel", ["_npu_reshape_and_cache", "npu_scatter_pa_kv_cache"])
def test_cache_writes(npu, form, kernel):
    key, value, expected = noise(3, 2, 32), noise(3, 2, 32), torch.zeros(2, 3, 8, 2, 32, dtype=torch.bfloat16)
    caches = [form(part) for part in expected]
    mode = {"cache_mode": "Norm"} if "scatter" in kernel and form is torch.clone else {}
    getattr(npu, kernel)(key, value, *caches, int32([9, -1, 23]), **mode)
    expected[:, 1, 1], expected[:, 2, 7] = torch.stack([key[0], value[0]]), torch.stack([key[2], value[2]])
    assert all(torch.equal(got, form(part)) for got, part in zip(caches, expected, strict=True))


def test_cache_reads(npu):
    keys = [noise(140, 1, 32), noise(3, 1, 32)]
    (cache, table), expected = paged(keys), torch.cat([keys[0][128:], keys[1]])
    loaded = npu.atb.npu_paged_cache_load(cache, cache, table, int32([12, 3]), seq_starts=int32([128, 0]))
    assert torch.equal(loaded[1], expected)
    buffers = [torch.zeros(17, 1, 32, dtype=cache.dtype) for _ in range(2)]
    npu.npu_gather_pa_kv_cache(
        cache, cache, table, int32([0, 12, 15]), *buffers, seq_offset=int32([128, 0]), is_seq_lens_cumsum=True
    )
    assert torch.equal(buffers[0][:15], expected) and buffers[1][15:].isnan().all()


def turned(x, angles, interleaved):
    pairs = x.float().unflatten(-1, (-1, 2)) if interleaved else torch.stack(x.float().chunk(2, -1), -1)
    result = torch.view_as_real(
        torch.view_as_complex(pairs.contiguous()) * torch.polar(torch.ones_like(angles), angles)
    )
    return result.flatten(-2) if interleaved else result.mT.flatten(-2)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(npu, interleaved):
    q, k, angles, positions = noise(2, 4, 64), noise(2, 2, 64), torch.randn(9, 32), torch.tensor([7, 2])
    expected = [turned(part, angles[positions, None], interleaved) for part in (q, k)]
    table = torch.cat([angles.cos(), angles.sin()], 1).bfloat16()
    npu._npu_rotary_embedding(positions, q.view(2, -1), k.view(2, -1), 64, table, not interleaved)
    close(q, expected[0], 3e-2)
    close(k, expected[1], 3e-2)


def test_apply_rotary_works_in_place(npu):
    q, k, angles = noise(1, 3, 4, 128), noise(1, 3, 2, 128), torch.randn(1, 3, 1, 64)
    expected = turned(k, angles, False)
    returned = npu.npu_apply_rotary_pos_emb(q, k, angles.cos().tile(2).bfloat16(), angles.sin().tile(2).bfloat16())
    close(k, expected, 3e-2)
    assert returned[0] is q

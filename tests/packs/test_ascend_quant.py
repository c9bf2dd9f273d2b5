"""The quantisers and quantised products, against arithmetic that is written element by element."""

import inspect
import math
import struct

import pytest
import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from shapecheck import stand_ins

FP4_VALUES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]
FP4, E8M0, FP8, BF16 = 296, 293, torch.float8_e4m3fn, torch.bfloat16
COUNTS, EXPERT_OF_ROW = torch.tensor([2, 0, 4]), [0, 0, 2, 2, 2, 2]
BY_ROWS = {"split_item": 2, "group_type": 0, "group_list_type": 1, "group_list": COUNTS}


@pytest.fixture(scope="module")
def npu():
    with stand_ins("torch_npu", "vllm_ascend.vllm_ascend_C"):
        import torch_npu

        yield torch_npu


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def close(actual, expected, tolerance=0.01):
    assert actual.shape == expected.shape
    assert (actual.double() - expected.double()).abs().max() <= tolerance * expected.double().abs().max()


def normal(*shape):
    return torch.randn(*shape).to(BF16)


def integers(*shape, bits=8):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=torch.int8)


def nibbles(codes):
    return ((codes[..., ::2] & 15) + 16 * (codes[..., 1::2].int() & 15)).to(torch.uint8).contiguous()


def encoded(scale):
    words = [struct.unpack("<I", struct.pack("<f", value))[0] for value in scale.flatten().tolist()]
    return torch.tensor(words).view(scale.shape)


def mx_matrix(*shape, four_bit=False):
    """What is stored, its scales in pairs, and the values that they stand for. Groups run along the last axis."""
    codes = torch.randint(0, 16, shape)
    values = torch.tensor(FP4_VALUES)[codes] if four_bit else torch.randn(shape).to(FP8)
    scale = torch.randint(124, 130, (*shape[:-1], 2 * math.ceil(shape[-1] / 64)), dtype=torch.uint8)
    true = values.float() * 2.0 ** (scale[..., torch.arange(shape[-1]) // 32].float() - 127)
    return nibbles(codes) if four_bit else values, scale.unflatten(-1, (-1, 2)), true


def by_row(rows, weight):
    return torch.stack([rows[at].double() @ weight[expert].double() for at, expert in enumerate(EXPERT_OF_ROW)])


@pytest.mark.parametrize("cumulative", [False, True])
@pytest.mark.parametrize("listed", [False, True])
def test_grouped_product_leaves_padding_unwritten(npu, cumulative, listed):
    x, weight, bias = normal(8, 32), normal(3, 16, 32).mT, torch.randn(3, 16)
    groups = BY_ROWS | ({"group_list": COUNTS.cumsum(0), "group_list_type": 0} if cumulative else {})
    split = list if listed else lambda stacked: [stacked]
    (result,) = npu.npu_grouped_matmul([x], split(weight), bias=split(bias), **groups)
    close(result[:6], by_row(x, weight) + bias[EXPERT_OF_ROW])
    assert result[6:].isnan().all()


def test_grouped_product_of_no_rows(npu):
    (result,) = npu.npu_grouped_matmul([normal(0, 32)], [normal(3, 32, 16)], **BY_ROWS | {"group_list": COUNTS * 0})
    assert result.shape == (0, 16)


def test_grouped_int8(npu):
    x, weight, scale, token_scale = integers(6, 32), integers(3, 32, 16), normal(3, 16), torch.rand(6)
    (raw,) = npu.npu_grouped_matmul([x], [weight], output_dtype=torch.int32, **BY_ROWS)
    assert torch.equal(raw, by_row(x, weight).int())
    scales = {"scale": [scale], "per_token_scale": [token_scale], "output_dtype": BF16}
    close(
        npu.npu_grouped_matmul([x], [weight], **scales, **BY_ROWS)[0],
        by_row(x * token_scale[:, None], weight * scale[:, None].float()),
    )


@pytest.mark.parametrize("groups", [1, 2])
def test_grouped_int8_by_int4(npu, groups):
    x, weight, scale, token_scale = (
        integers(6, 32),
        integers(3, 32, 16, bits=4),
        torch.rand(3, groups, 16),
        torch.rand(6),
    )
    true = weight * scale[:, torch.arange(32) * groups // 32]
    given = {"scale": [encoded(scale)], "bias": [8 * true.sum(1)], "per_token_scale": [token_scale]}
    (result,) = npu.npu_grouped_matmul([x], [nibbles(weight).view(torch.int32)], output_dtype=BF16, **given, **BY_ROWS)
    close(result, by_row(x * token_scale[:, None], true))


def test_grouped_weight_only(npu):
    x, weight, scale, offset = normal(6, 64), integers(3, 64, 16, bits=4), normal(3, 2, 16), normal(3, 2, 16)
    group = torch.arange(64) // 32
    packed, given = nibbles(weight).view(torch.int32), {"antiquant_scale": [scale], "antiquant_offset": [offset]}
    (result,) = npu.npu_grouped_matmul([x], [packed], **given, **BY_ROWS)
    close(result, by_row(x, (weight + offset[:, group].float()) * scale[:, group]))


@pytest.mark.parametrize(("narrow_input", "narrow_weight"), [(False, False), (True, True), (False, True)])
@pytest.mark.parametrize("inner_size", [64, 144])
def test_mx_products(npu, narrow_input, narrow_weight, inner_size):
    x, token_scale, true_x = mx_matrix(6, inner_size, four_bit=narrow_input)
    weight, scale, true_weight = mx_matrix(3, 16, inner_size, four_bit=narrow_weight)
    weight, scale = weight.mT, scale.transpose(1, 2)
    x_dtype, weight_dtype = FP4 if narrow_input else None, FP4 if narrow_weight else None
    names = {"x1_dtype": x_dtype, "x2_dtype": weight_dtype, "scale_dtype": E8M0, "pertoken_scale_dtype": E8M0}
    dense = npu.npu_quant_matmul(
        x, weight[0], scale[0], pertoken_scale=token_scale, output_dtype=BF16, group_sizes=[1, 1, 32], **names
    )
    close(dense, F.linear(true_x, true_weight[0]))
    given = {"scale": [scale], "scale_dtype": E8M0} if narrow_input == narrow_weight else {"antiquant_scale": [scale]}
    given |= {"x_dtype": x_dtype, "weight_dtype": weight_dtype, "per_token_scale_dtype": E8M0}
    (result,) = npu.npu_grouped_matmul(
        [x], [weight], per_token_scale=[token_scale], output_dtype=BF16, **given, **BY_ROWS
    )
    close(result, by_row(true_x, true_weight.mT))


@pytest.mark.parametrize(("target", "largest"), [(None, 127), (torch.quint4x2, 7), (FP8, 448)])
def test_dynamic_quant(npu, target, largest):
    x = normal(3, 2, 16)
    values, scale = npu.npu_dynamic_quant(x, dst_type=target)
    torch.testing.assert_close(scale, torch.linalg.vector_norm(x.float(), math.inf, -1) / largest)
    exact = x / scale[..., None]
    expected = exact.to(FP8) if target == FP8 else exact.round().to(torch.int8)
    assert torch.equal(values.view(torch.uint8), nibbles(expected) if largest == 7 else expected.view(torch.uint8))


def test_dynamic_quant_of_zeros_and_of_padding(npu):
    values, scale = npu.npu_dynamic_quant(torch.tensor([[0, 0], [math.nan, 1]], dtype=BF16))
    assert not values.any()
    assert scale[0] == 0
    assert scale[1].isnan()


@pytest.mark.parametrize("divide", [False, True])
def test_quantize_saturates(npu, divide):
    x, step, zero = 20 * torch.randn(5, 8), 2.0 ** torch.randint(-4, 0, (8,)), 2 * torch.randint(-9, 9, (8,)).int()
    expected = torch.fake_quantize_per_channel_affine(x, step, zero, 1, -128, 127) / step + zero
    given = (step, zero) if divide else (1 / step, zero.float())
    assert torch.equal(npu.npu_quantize(x, *given, torch.qint8, -1, divide), expected.to(torch.int8))


@pytest.mark.parametrize("as_int64", [False, True])
def test_static_product(npu, as_int64):
    x, weight, scale, bias = integers(2, 4, 32), integers(32, 16), torch.rand(16) / 100, 99 * integers(16).int()
    given, result_dtype = (encoded(scale), torch.float16) if as_int64 else (scale, BF16)
    result = npu.npu_quant_matmul(x, weight, given, bias=bias, output_dtype=result_dtype)
    close(result, (x.long() @ weight.long() + bias) * scale)


@pytest.mark.parametrize("target", [torch.int8, FP8])
def test_a_layer_quantised_per_token_is_near_the_unquantised_one(npu, target):
    x, weight, bias = normal(4, 256), normal(16, 256), torch.randn(16)
    (rows, token_scale), (values, scale) = (npu.npu_dynamic_quant(each, dst_type=target) for each in (x, weight))
    result = npu.npu_quant_matmul(rows, values.T, scale, pertoken_scale=token_scale, bias=bias, output_dtype=BF16)
    close(result, F.linear(x.float(), weight.float(), bias), 0.05)


@pytest.mark.parametrize("transposed", [False, True])
def test_int4_product(npu, transposed):
    x, weight, scale, token_scale = integers(4, 32, bits=4), integers(32, 16, bits=4), torch.rand(16), torch.rand(4)
    packed = nibbles(weight.T).view(torch.int32).T if transposed else nibbles(weight).view(torch.int32)
    result = npu.npu_quant_matmul(
        nibbles(x).view(torch.int32), packed, scale, pertoken_scale=token_scale, output_dtype=torch.float16
    )
    close(result, (x * token_scale[:, None]) @ (weight * scale))


def mx_values(values, scale):
    """What a quantiser's two results stand for."""
    if values.dtype != FP8:
        pairs = values.view(torch.uint8)
        values = torch.tensor(FP4_VALUES)[torch.stack([pairs % 16, pairs // 16], -1).flatten(-2).long()]
    exponents = scale.view(torch.uint8).flatten(-2)[..., torch.arange(values.shape[-1]) // 32]
    return values.double() * 2.0 ** (exponents.double() - 127)


def gated(x, limit=math.inf):
    gate, up = x.chunk(2, -1)
    return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


@pytest.mark.parametrize(("target", "scale_alg"), [(FP8, 0), (FP8, 1), (FP4, 0)])
def test_mx_scales(npu, target, scale_alg):
    x = normal(3, 144) * torch.tensor([[1], [100], [0.01]]).to(BF16)
    values, scale = npu.npu_dynamic_mx_quant(x, dst_type=target, scale_alg=scale_alg)
    for row, exponents in zip(x, scale.flatten(1).tolist(), strict=True):
        peaks = [group.abs().max().item() for group in row.split(32)]
        down = [math.floor(math.log2(peak)) - (8 if target == FP8 else 2) for peak in peaks]
        up = [math.ceil(math.log2(peak / 448)) for peak in peaks]
        assert exponents == [127 + exponent for exponent in (up if scale_alg else down)] + [0]
    for row, expected in zip(mx_values(values, scale), x, strict=True):
        close(row, expected, 0.25 if target == FP4 else 0.125)


@pytest.mark.parametrize(
    ("mode", "expected"), [("rint", [0, 1, 1, 2, 2, 4, -4, 6]), ("round", [0.5, 1, 1.5, 2, 3, 4, -6, 6])]
)
def test_float4_ties(npu, mode, expected):
    x = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, -5, 7]], dtype=BF16)
    assert mx_values(*npu.npu_dynamic_mx_quant(x, round_mode=mode)).tolist() == [expected]


def test_mx_scale_of_zeros_and_of_padding(npu):
    values, scale = npu.npu_dynamic_mx_quant(torch.tensor([[0, 0], [math.nan, 1]], dtype=BF16), dst_type=FP8)
    assert not values.float().any()
    assert scale.flatten().tolist() == [0, 0, 255, 0]


def test_products_of_blocks(npu):
    x, weight, scale = normal(6, 160), torch.randn(3, 160, 144).to(FP8), torch.rand(3, 2, 2)
    rows, token_scale = npu.npu_dynamic_block_quant(x, dst_type=FP8)
    peaks = torch.stack([block.float().abs().amax(1) for block in x.split(128, 1)], 1)
    torch.testing.assert_close(token_scale, peaks / 448)
    true = weight.float() * torch.kron(scale, torch.ones(1, 128, 128))[:, :160, :144]
    given = {"pertoken_scale": token_scale, "group_sizes": [1, 128, 128], "output_dtype": BF16}
    close(npu.npu_quant_matmul(rows, weight[0], scale[0], **given), x.float() @ true[0], 0.05)
    given = {"scale": [scale], "per_token_scale": [token_scale], "output_dtype": BF16}
    close(npu.npu_grouped_matmul([rows], [weight], **given, **BY_ROWS)[0], by_row(x, true), 0.05)


@pytest.mark.filterwarnings("ignore:.*int4-groups-not-for-nz")
@pytest.mark.parametrize("group_size", [0, 32])
def test_weight_only_product(npu, group_size):
    x, weight, bias = normal(4, 80), integers(80, 16, bits=4), torch.randn(16)
    scale, offset = (normal(3, 16), normal(3, 16)) if group_size else (normal(16), normal(16))
    group = torch.arange(80) // 32 if group_size else ...
    stored = npu.npu_convert_weight_to_int4pack(weight.int()) if group_size else weight
    result = npu.npu_weight_quant_batchmatmul(x, stored, scale, offset, bias=bias, antiquant_group_size=group_size)
    close(result, x.float() @ ((weight + offset[group].float()) * scale[group]) + bias)


def test_float4_weights_packed_into_float32(npu):
    x, codes = normal(6, 64), torch.randint(0, 16, (3, 64, 16))
    values, scale = torch.tensor(FP4_VALUES)[codes], torch.randint(124, 130, (3, 2, 16), dtype=torch.uint8)
    packed = npu.npu_convert_weight_to_int4pack(values)
    assert torch.equal(packed.view(torch.uint8), nibbles(codes))
    (result,) = npu.npu_grouped_matmul([x], [packed], antiquant_scale=[scale], **BY_ROWS)
    close(result, by_row(x, values * 2.0 ** (scale[:, torch.arange(64) // 32].float() - 127)))


@pytest.mark.parametrize("columns_first", [False, True])
def test_batched_mx_product(npu, columns_first):
    (x, x_scale, true_x), (weight, scale, true_weight) = mx_matrix(4, 2, 128), mx_matrix(2, 16, 128)
    if not columns_first:
        weight, scale = weight.mT, scale.transpose(1, 2)
    scales = {"x1_scale": x_scale.view(torch.float8_e8m0fnu), "x2_scale": scale.view(torch.float8_e8m0fnu)}
    order = (0, 2, 1) if columns_first else (0, 1, 2)
    result = npu.npu_transpose_quant_batchmatmul(x, weight, BF16, perm_x2=order, **scales)
    close(result, torch.einsum("mbk,bnk->mbn", true_x, true_weight))


def test_kronecker(npu):
    x, left, right = normal(3, 4, 16), normal(4, 4), normal(16, 16)
    turned = x.flatten(1).float() @ torch.kron(left.float().T.contiguous(), right.float())
    values, scale = npu.npu_kronecker_quant(x, left, right, 0.9, torch.int32)
    torch.testing.assert_close(scale, turned.abs().amax(1) * 0.9 / 7)
    expected = (turned / scale[:, None]).round().clamp(-8, 7).to(torch.int8)
    assert torch.equal(values.flatten(1).view(torch.uint8), nibbles(expected))
    close(mx_values(*npu.npu_kronecker_quant(x, left, right, 1.0, FP4)), turned, 0.25)


def test_norms(npu):
    x, residual, gamma, beta = normal(4, 96), normal(4, 96), normal(96), normal(96)
    expected, given = (
        F.rms_norm((x + residual).float(), [96], gamma.float(), 0.1) + beta,
        {"beta": beta, "epsilon": 0.1},
    )
    step, zero = torch.full((96,), 0.125, dtype=BF16), torch.full((96,), 3, dtype=BF16)
    values, _, total = npu.npu_add_rms_norm_quant(x, residual, gamma, step, zero, **given)
    close((values - 3) * 0.125, expected, 0.02)
    values, _, again, scale, _ = npu.npu_add_rms_norm_dynamic_quant(
        x, residual, gamma, output_mask=[True, False], **given
    )
    close(values * scale[:, None], expected)
    values, scale = torch.ops._C_ascend.npu_rms_norm_dynamic_quant(total, gamma, **given)
    close(values * scale[:, None], expected)
    values, once_more, scale, _ = npu.npu_add_rms_norm_dynamic_mx_quant(x, residual, gamma, dst_type=FP8, **given)
    close(mx_values(values, scale), expected, 0.125)
    close(mx_values(*npu.npu_rms_norm_dynamic_mx_quant(total, gamma, dst_type=FP8, **given)[:2]), expected, 0.125)
    assert all(torch.equal(each, x + residual) for each in (total, again, once_more))


@pytest.mark.parametrize("form", ["stacked", "listed", "int4", "apart", "vendor"])
def test_int8_experts_with_swiglu(npu, form):
    x, weight, scale, x_scale = integers(8, 32), integers(3, 32, 64, bits=4), torch.rand(3, 64) / 9, torch.rand(8) / 50
    true, own, ends, limit = weight * scale[:, None], torch.ops._C_ascend, COUNTS.cumsum(0), 2.0
    if form == "stacked":
        result = own.grouped_matmul_swiglu_quant_weight_nz(x, weight, scale, x_scale, ends, swiglu_limit=limit)
    elif form == "listed":
        given = (x, list(weight), list(scale), x_scale, ends)
        result = own.grouped_matmul_swiglu_quant_weight_nz_tensor_list(*given, swiglu_limit=limit)
    elif form == "int4":
        given = (x, [nibbles(weight).view(torch.int32)], [encoded(scale)], x_scale, COUNTS, None, [8 * true.sum(1)])
        result = own.grouped_matmul_swiglu_quant_v2(*given, group_list_type=1, swiglu_limit=limit)
    elif form == "apart":
        (sums,) = npu.npu_grouped_matmul([x], [weight], output_dtype=torch.int32, **BY_ROWS)
        given = {"weight_scale": scale, "activation_scale": x_scale, "group_index": COUNTS}
        result = own.npu_dequant_swiglu_quant(sums, quant_mode=1, swiglu_mode=1, clamp_limit=limit, **given)
    else:
        result, limit = npu.npu_grouped_matmul_swiglu_quant_v2(x, [weight], [scale], x_scale, ends), math.inf
    close(result[0][:6] * result[1][:6, None], gated(by_row(x * x_scale[:, None], true), limit))
    assert result[1][6:].isnan().all()


def test_swiglu_with_a_slope_and_a_shift(npu):
    sums, scale = integers(4, 64).int(), torch.rand(64) / 10
    gate, up = (sums * scale).chunk(2, 1)
    given = {"quant_mode": 1, "swiglu_mode": 1, "glu_alpha": 1.702, "glu_bias": 1.0}
    values, step = torch.ops._C_ascend.npu_dequant_swiglu_quant(sums, weight_scale=scale, **given)
    close(values * step[:, None], F.silu(1.702 * gate) / 1.702 * (up + 1))


@pytest.mark.parametrize("four_bit", [False, True])
def test_mx_experts_with_swiglu(npu, four_bit):
    x, x_scale, true_x = mx_matrix(6, 64, four_bit=four_bit)
    weight, scale, true_weight = mx_matrix(3, 128, 64, four_bit=four_bit)
    given = {"x_dtype": FP4, "weight_dtype": FP4, "quant_dtype": FP4} if four_bit else {"quant_dtype": FP8}
    given |= {"dequant_mode": 2, "quant_mode": 2, "weight_scale_dtype": E8M0, "x_scale_dtype": E8M0}
    result = npu.npu_grouped_matmul_swiglu_quant_v2(
        x, [weight.mT], [scale.transpose(1, 2)], x_scale, COUNTS.cumsum(0), **given
    )
    close(mx_values(*result), gated(by_row(true_x, true_weight.mT)), 0.25 if four_bit else 0.125)


def test_swiglu_to_mx(npu):
    x, weights = 3 * normal(8, 128), torch.rand(8)
    values, scale, _ = torch.ops._C_ascend.npu_swiglu_group_quant(x, weights, COUNTS, quant_mode=2, clamp_value=2.0)
    close(mx_values(values, scale)[:6], (gated(x.float(), 2) * weights[:, None])[:6], 0.125)
    assert scale[6:].float().isnan().all()


LAYERS = {
    "static": lambda npu, x, w: npu.npu_quant_matmul(
        npu.npu_quantize(x, w[0], w[0], torch.qint8, -1, False), w.to(torch.int8), w[0].long(), output_dtype=torch.half
    ),
    "int4": lambda npu, x, w: npu.npu_dynamic_quant(x, dst_type=torch.quint4x2)[0],
    "mx": lambda npu, x, w: npu.npu_quant_matmul(
        (pair := npu.npu_dynamic_mx_quant(x))[0],
        w[:, :64].to(torch.uint8).T,
        w[:2, :, None].to(torch.uint8).expand(2, 128, 2),
        pertoken_scale=pair[1],
        output_dtype=BF16,
        x1_dtype=FP4,
        x2_dtype=FP4,
    ),
    "blocks": lambda npu, x, w: npu.npu_dynamic_block_quant(x)[0],
    "weight only": lambda npu, x, w: npu.npu_weight_quant_batchmatmul(x, w.to(torch.int8), w[0]),
    "kronecker": lambda npu, x, w: npu.npu_kronecker_quant(x.view(-1, 8, 16), w[:8, :8], w[:16, :16])[0],
    "norm": lambda npu, x, w: npu.npu_add_rms_norm_quant(x, x, w[0], w[0], w[0])[0],
    "dynamic norm": lambda npu, x, w: npu.npu_add_rms_norm_dynamic_quant(x, x, w[0])[0],
    "mx norm": lambda npu, x, w: npu.npu_add_rms_norm_dynamic_mx_quant(x, x, w[0], dst_type=FP8)[0],
    "swiglu": lambda npu, x, w: npu.npu_dequant_swiglu_quant(x.int(), weight_scale=w[0].float(), quant_mode=1)[0],
    "mx swiglu": lambda npu, x, w: npu.npu_swiglu_group_quant(x, None, None, quant_mode=2)[0],
}


class References:
    """The arithmetic alone, as a compiler calls it."""

    def __getattr__(self, name):
        kernel = getattr(torch.ops._C_ascend if "swiglu" in name else torch.ops.npu, name)

        def compute(*args, **kwargs):
            (bound := inspect.signature(kernel).bind(*args, **kwargs)).apply_defaults()
            function = kernel.reference.compute
            return function(**{key: bound.arguments[key] for key in inspect.signature(function).parameters})

        return compute


@pytest.mark.parametrize("name", LAYERS)
def test_the_number_of_rows_stays_symbolic(npu, name):
    with FakeTensorMode(shape_env=ShapeEnv()) as mode, enable_python_dispatcher():
        rows = mode.shape_env.create_symintnode(mode.shape_env.create_symbol(5, ConstantSource("rows")), hint=5)
        result = LAYERS[name](References(), torch.empty(rows, 128, dtype=BF16), torch.empty(128, 128, dtype=BF16))
    assert result.shape[0].node.expr.is_symbol


@pytest.mark.parametrize("scale_shape", [(2, 1, 128), (1,)])
def test_decoding_from_an_int8_cache(npu, scale_shape):
    query, key, value = normal(1, 8, 1, 128), integers(130, 2, 128), integers(130, 2, 128)
    caches = torch.zeros(2, 3, 2, 4, 128, 32, dtype=torch.int8)
    npu.npu_scatter_pa_kv_cache(key, value, *caches, torch.arange(128, 258))
    key_scale, value_scale = (torch.rand(2, *scale_shape) / 100).to(BF16)
    result, _ = npu.npu_fused_infer_attention_score(
        query,
        *caches,
        key_antiquant_scale=key_scale,
        value_antiquant_scale=value_scale,
        block_table=torch.tensor([[1, 2]], dtype=torch.int32),
        actual_seq_lengths_kv=[130],
        num_heads=8,
        num_key_value_heads=2,
        input_layout="BNSD",
        scale=0.1,
        block_size=128,
        inner_precise=1,
    )
    true_key, true_value = key.transpose(0, 1) * key_scale.float(), value.transpose(0, 1) * value_scale.float()
    expected = F.scaled_dot_product_attention(query[0].float(), true_key, true_value, scale=0.1, enable_gqa=True)
    close(result[0], expected)


@pytest.mark.parametrize("listed", [False, True])
def test_int4_experts_as_vllm_ascend_runs_them(npu, listed):
    def prepared(weight, scale):
        parts = nibbles(weight).view(torch.int32), encoded(scale), 8 * (weight * scale.view(3, 1, -1)).sum(1)
        return [list(part) if listed else [part] for part in parts]

    x, x_scale, first, second = integers(6, 32), torch.rand(6), integers(3, 32, 64, bits=4), integers(3, 32, 16, bits=4)
    first_scale, second_scale = torch.rand(3, 64) / 100, torch.rand(3, 1, 16)
    weight, scale, bias = prepared(first, first_scale)
    hidden, hidden_scale = torch.ops._C_ascend.grouped_matmul_swiglu_quant_v2(
        x, weight, scale, x_scale, COUNTS, weight_assist_matrix=bias, group_list_type=1
    )
    close(hidden * hidden_scale[:, None], gated(by_row(x * x_scale[:, None], first * first_scale[:, None])))
    weight, scale, bias = prepared(second, second_scale)
    given = {"scale": scale, "bias": bias, "per_token_scale": [hidden_scale], "output_dtype": BF16}
    (result,) = npu.npu_grouped_matmul([hidden], weight, **given, **BY_ROWS)
    close(result, by_row(hidden * hidden_scale[:, None], second * second_scale))


@pytest.mark.parametrize(
    ("options", "gate", "up"),
    [
        ({"activate_left": True}, slice(64), slice(64, None)),
        ({}, slice(64, None), slice(64)),
        ({"swiglu_mode": 1, "glu_alpha": 1.0, "glu_bias": 0.0}, slice(0, None, 2), slice(1, None, 2)),
    ],
)
def test_which_half_torch_npu_activates(npu, options, gate, up):
    x = normal(4, 128)
    values, scale = npu.npu_dequant_swiglu_quant(x, quant_mode=1, **options)
    close(values * scale[:, None], F.silu(x[:, gate].float()) * x[:, up])


def test_gating_by_softmax(npu):
    logits = torch.tensor([[0.0, 2.0, 1.0], [3.0, 0.0, 1.0]])
    weights, experts, rows = npu.npu_moe_gating_top_k_softmax(logits, k=2)
    assert (experts.tolist(), rows.tolist()) == ([[1, 2], [0, 2]], [[0, 2], [1, 3]])
    close(weights, logits.softmax(1).gather(1, experts.long()))

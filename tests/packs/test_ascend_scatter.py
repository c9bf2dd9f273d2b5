import pytest

from tests.packs.calls import call, found, ints, t

SINGLE, SCATTER = "torch_npu._npu_reshape_and_cache_siso", "torch_npu.npu_scatter_pa_kv_cache"
LATENT = {"key": t(3, 1, 576), "key_cache": t(2, 128, 1, 576), "slot_indices": ints([0, -1, 255])}


def pair(rows, cache, dtype="bfloat16"):
    given, kept = t(*rows, dtype=dtype), t(*cache, dtype=dtype)
    return {"key": given, "value": given, "key_cache": kept, "value_cache": kept, "slot_mapping": ints([0, -1, 255])}


DEFAULT_MODE = pair((3, 2, 64), (2, 128, 2, 64))
PLAIN = DEFAULT_MODE | {"cache_mode": "Norm"}
NZ = pair((3, 2, 64), (2, 8, 128, 16))
NZ_INT8 = pair((3, 2, 64), (2, 2, 2, 128, 32), "int8")
OTHER_PAGES = [(1, 128), (3, 128), (2, 64), (2, 256)]
NOT_NZ = [(16, 128, 8), (16, 128, 16), (1, 4, 128, 16), (4, 4, 128, 16), (2, 2, 128, 16), (2, 8, 128, 16)]
NOT_NZ += [(2, 4, 1, 16, 128, 16)]
FP8 = pair((3, 2, 64), (2, 128, 2, 64), "float8_e4m3fn") | {"cache_mode": "Norm"}


@pytest.mark.parametrize(
    ("kwargs", "rules"),
    [
        (LATENT, ""),
        (LATENT | {"slot_indices": t(3, dtype="int32")}, ""),
        (LATENT | {"key": t(3, 576)}, "rank-mismatch"),
        (LATENT | {"key": t(4, 1, 576)}, "one-slot-per-row"),
        (LATENT | {"key": t(2, 1, 576)}, "one-slot-per-row"),
        (LATENT | {"slot_indices": ints([0, 0, 6])}, "slot-written-twice?"),
        (LATENT | {"key": t(3, 1, 512)}, "cache-shape"),
        (LATENT | {"key": t(3, 1, 576, dtype="float16")}, "mixed-dtypes"),
        (LATENT | {"key_cache": t(2, 128, 1, 576, stride=[147456, 1152, 576, 1])}, "written-tensor-strided"),
        (LATENT | {"slot_indices": ints([0, 1, 256])}, "slot-beyond-cache"),
        (LATENT | {"slot_indices": ints([5, 5, 6])}, "slot-written-twice?"),
        (LATENT | {"slot_indices": ints([-1, -1, -1])}, ""),
    ],
)
def test_single(kwargs, rules):
    assert found(call(SINGLE, kwargs)) == rules


@pytest.mark.parametrize(
    ("kwargs", "chip", "rules"),
    [
        *[(base, None, "") for base in (PLAIN, NZ, NZ_INT8, PLAIN | {"cache_mode": None})],
        (PLAIN | {"value": t(3, 2, 8), "value_cache": t(2, 128, 2, 8)}, None, ""),
        (NZ | {"key": NZ_INT8["key"], "key_cache": t(2, 4, 128, 32, dtype="int8")}, None, ""),
        (PLAIN | {"key": t(1, 3, 2, 64), "compress_lens": ints([[0, 0]]), "seq_lens": ints([3])}, None, ""),
        (PLAIN | {"value": t(), "value_cache": t()}, None, ""),
        (PLAIN | {"slot_mapping": ints([0, 1, 2], "int64")}, None, ""),
        (PLAIN | {"slot_mapping": ints([0, 1, 2], "int16")}, None, "index-dtype"),
        (PLAIN | {"slot_mapping": ints([0, 1, 2], device="cpu")}, None, "tensor-not-on-npu"),
        (PLAIN | {"cache_mode": "ND"}, None, "unknown-cache-mode"),
        (PLAIN | {"key": t(3, 128)}, None, "rank-mismatch"),
        (PLAIN | {"value": t(4, 2, 64)}, None, "key-value-mismatch"),
        (PLAIN | {"value_cache": t(4, 64, 2, 64)}, None, "key-value-mismatch"),
        (PLAIN | {"key": t(3, 2, 64, dtype="float16")}, None, "mixed-dtypes"),
        (PLAIN | {"slot_mapping": ints([0, 1])}, None, "one-slot-per-row"),
        (PLAIN | {"slot_mapping": ints([0, 1, 2, 999])}, None, "slots-without-rows?"),
        (PLAIN | {"slot_mapping": ints([0, 1, 256])}, None, "slot-beyond-cache"),
        (NZ_INT8 | {"slot_mapping": ints([0, 1, 256])}, None, "slot-beyond-cache"),
        (DEFAULT_MODE, None, "plain-cache-in-nz-mode?"),
        (DEFAULT_MODE, "A2", "cache-shape-for-mode"),
        (DEFAULT_MODE, "A3", "cache-shape-for-mode"),
        (PLAIN | {"cache_mode": ""}, None, ""),
        (pair((3, 128, 16), (2, 128, 128, 16)), None, ""),
        *[(PLAIN | {"key": t(1, 3, 2, 64), name: ints([3])}, None, "") for name in ("compress_lens", "seq_lens")],
        (PLAIN | {"value": t(0), "value_cache": t(0)}, None, ""),
        *[(PLAIN | {"value_cache": t(*pages, 2, 64)}, None, "key-value-mismatch") for pages in OTHER_PAGES],
        (PLAIN | {"value_cache": t(2, 128, 2, 32)}, None, "cache-shape-for-mode"),
        (NZ | {"key_cache": t(2, 2, 4, 128, 16)}, None, ""),
        *[(NZ | {"value_cache": t(2, *shape)}, None, "cache-shape-for-mode") for shape in NOT_NZ],
        (pair((3, 2, 24), (2, 3, 128, 16)), None, "cache-shape-for-mode"),
        (NZ | {"cache_mode": "Norm"}, None, "cache-shape-for-mode"),
        (NZ | {"key_cache": t(2, 4, 128, 32)}, None, "cache-shape-for-mode"),
        (NZ | {"key_cache": t(2, 4, 128, 16)}, None, "cache-shape-for-mode"),
        (NZ | {"key_cache": t(2, 4, 2, 128, 16)}, None, "cache-shape-for-mode"),
        (FP8, None, "cache-dtype-not-portable?"),
        (FP8, "950", ""),
        (PLAIN, "310P", "unsupported-on-chip"),
    ],
)
def test_scatter(kwargs, chip, rules):
    assert found(call(SCATTER, kwargs), versions={"chip": chip} if chip else {}) == rules


def test_310p_has_no_single_cache_kernel():
    assert found(call(SINGLE, LATENT), versions={"chip": "310P"}) == "unsupported-on-chip"

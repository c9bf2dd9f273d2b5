import pytest

from tests.packs.calls import call, found, ints, judge, returned, t

PREFILL, DECODE = "flashinfer.BatchPrefillWithPagedKVCacheWrapper", "flashinfer.BatchDecodeWithPagedKVCacheWrapper"
CASCADE = "flashinfer.MultiLevelCascadeAttentionWrapper"


def half(*shape, **more):
    return t(*shape, dtype="float16", **more)


def index(size):
    return t(size, dtype="int32")


WORKSPACE = {"float_workspace_buffer": t(2**27, dtype="uint8")}
HEADS = {"num_qo_heads": 8, "num_kv_heads": 2, "page_size": 16}
OFFSETS, PAGES, LAST = ints([0, 2, 3]), ints([3, 0, 1, 99]), ints([16, 5])
CACHE = {"paged_kv_cache": half(4, 2, 16, 2, 64)}
CALLS = {
    PREFILL: (
        WORKSPACE,
        {"qo_indptr": ints([0, 1, 6]), "paged_kv_indptr": OFFSETS, "paged_kv_indices": PAGES}
        | {"paged_kv_last_page_len": LAST, "head_dim_qk": 64},
        {"q": half(6, 8, 64)},
    ),
    DECODE: (
        WORKSPACE,
        {"indptr": OFFSETS, "indices": PAGES, "last_page_len": LAST, "head_dim": 64},
        {"q": half(2, 8, 64)},
    ),
    CASCADE: (
        WORKSPACE | {"num_levels": 2},
        {"qo_indptr_arr": [ints([0, 6]), ints([0, 1, 6])], "paged_kv_indptr_arr": [ints([0, 1]), OFFSETS]}
        | {"paged_kv_indices_arr": [ints([2]), PAGES], "paged_kv_last_page_len": [ints([16]), LAST], "head_dim": 64},
        {"q": half(6, 8, 64)},
    ),
}


def steps(wrapper, init=None, plan=None, run=None):
    changes = {"__init__": init or {}, "plan": HEADS | (plan or {}), "run": CACHE | (run or {})}
    return [call(f"{wrapper}.{name}", base | changes[name]) for name, base in zip(changes, CALLS[wrapper], strict=True)]


def cache(*shape):
    return {"paged_kv_cache": half(*shape)}


def pair(keys, values):
    return {"paged_kv_cache": {"tuple": [keys, values]}}


def typed(given, dtype, *names):
    """The named tensors, or else all of them, in another dtype."""

    def cast(value):
        return list(map(cast, value)) if isinstance(value, list) else value | {"dtype": dtype}

    return {name: cast(given[name]) for name in names or given if isinstance(given[name], (dict, list))}


def long(wrapper, *names):
    return typed(CALLS[wrapper][1], "int64", *names)


GRAPH = {"use_cuda_graph": True, "qo_indptr_buf": index(3), "paged_kv_indptr_buf": index(3)}
GRAPH |= {"paged_kv_indices_buf": index(4), "paged_kv_last_page_len_buf": index(2)}
LARGER = {"qo_indptr_buf": index(4), "paged_kv_indptr_buf": index(4), "paged_kv_last_page_len_buf": index(3)}
BY_HEAD = {"return_lse": True, "lse_layout": "HN"}
ONE_TOKEN = {"page_size": 1, "paged_kv_last_page_len": ints([1, 1])}
KEYS = half(4, 16, 2, 64)
BF16 = {"q": t(6, 8, 64), "paged_kv_cache": t(4, 2, 16, 2, 64)}


@pytest.mark.parametrize(
    ("init", "plan", "run", "rules"),
    [
        ({}, {}, {}, ""),
        ({"float_workspace_buffer": t(2**27, dtype="uint8", offset=8)}, {}, {}, "wrapper-workspace-misaligned"),
        ({"float_workspace_buffer": t(2**25, dtype="float32", offset=4)}, {}, {}, ""),
        *[({}, long(PREFILL, name), {}, "wrapper-index-form") for name in long(PREFILL)],
        *[({}, {name: t(3, 1, dtype="int32")}, {}, "wrapper-index-form") for name in long(PREFILL)],
        ({}, long(PREFILL), {}, "wrapper-index-int64?"),
        ({}, typed(CALLS[PREFILL][1], "int16"), {}, "wrapper-index-form"),
        (GRAPH, long(PREFILL), {}, "wrapper-index-form wrapper-index-int64?"),
        (GRAPH | typed(GRAPH, "int64"), long(PREFILL), {}, "wrapper-index-int64?"),
        (GRAPH | typed(GRAPH, "int64", "paged_kv_indices_buf"), {}, {}, "wrapper-index-form"),
        (GRAPH, long(PREFILL, "paged_kv_indices"), {}, ""),
        (GRAPH, long(PREFILL, "paged_kv_last_page_len"), {}, "wrapper-index-int64?"),
        ({}, {"qo_indptr": ints([0, 1, 6], device="cpu")}, {}, ""),
        ({}, {"qo_indptr": ints([0, 6])}, {}, "length-count-mismatch"),
        ({}, {"paged_kv_last_page_len": ints([16])}, {}, "length-count-mismatch"),
        ({}, {"qo_indptr": ints([0, 7, 6])}, {}, "lengths-not-cumulative"),
        ({}, {"paged_kv_indices": ints([3, 0])}, {}, "wrapper-pages-missing"),
        ({}, {"paged_kv_indptr": ints([0, 2, 4])}, {}, "wrapper-page-out-of-range"),
        ({}, {"paged_kv_indices": ints([3, -1, 1])}, {}, "wrapper-page-out-of-range"),
        ({}, {"paged_kv_indptr": ints([1, 2, 3]), "paged_kv_indices": ints([-1, 0, 1])}, {}, ""),
        ({}, {"paged_kv_last_page_len": ints([0, 5])}, {}, "wrapper-last-page-length"),
        ({}, {"paged_kv_last_page_len": ints([17, 5])}, {}, "wrapper-last-page-length"),
        ({}, {"paged_kv_indptr": ints([0, 2, 2]), "paged_kv_last_page_len": ints([1, 0])}, {}, ""),
        ({}, {"num_qo_heads": 7}, {"q": half(6, 7, 64)}, "heads-not-divisible"),
        (GRAPH, {}, {}, ""),
        (GRAPH | {"qo_indptr_buf": None}, {}, {}, "wrapper-graph-buffers"),
        (GRAPH | LARGER, {}, {}, "wrapper-graph-plan"),
        (GRAPH | {"paged_kv_indices_buf": index(3)}, {}, {}, "wrapper-graph-plan"),
        ({}, {}, BF16, "wrapper-dtype-mismatch"),
        ({}, {"q_data_type": {"torch_dtype": "bfloat16"}}, BF16, ""),
        ({}, {"q_data_type": "half"}, {}, ""),
        ({}, {"kv_data_type": "float8_e4m3fn"}, {}, "wrapper-dtype-mismatch"),
        ({}, {}, {"q": half(8, 8, 64)}, "wrapper-rows-mismatch"),
        ({}, {}, {"q": half(6, 4, 64)}, "wrapper-shape-mismatch"),
        ({}, {}, cache(4, 2, 32, 2, 64), "wrapper-shape-mismatch"),
        ({}, {}, cache(4, 2, 2, 16, 64), "wrapper-layout"),
        ({"kv_layout": "HND"}, {}, cache(4, 2, 2, 16, 64), ""),
        ({"kv_layout": "HND"}, {}, {}, "wrapper-layout"),
        ({"kv_layout": "nhd"}, {}, {}, "wrapper-layout"),
        ({}, {}, cache(2, 4, 16, 2, 64), "wrapper-cache-form"),
        ({}, {}, pair(half(4, 16, 2, 64), half(4, 16, 2, 32)), "wrapper-shape-mismatch"),
        ({}, {"head_dim_vo": 128}, pair(half(4, 16, 2, 64), half(4, 16, 2, 128)) | {"out": half(6, 8, 128)}, ""),
        ({}, ONE_TOKEN, pair(half(4, 2, 64), half(4, 2, 64)), ""),
        ({}, ONE_TOKEN, cache(4, 2, 2, 64), ""),
        ({}, {}, cache(4, 2, 2, 64), "wrapper-shape-mismatch"),
        ({}, {"window_left": 7}, {"window_left": 7}, ""),
        ({}, {}, {"window_left": 7}, "wrapper-window-mismatch"),
        ({}, {"o_data_type": "bfloat16"}, {"out": half(6, 8, 64)}, "output-mismatch"),
        ({}, {}, {"lse": t(6, 8, dtype="float32"), "return_lse": True}, ""),
        ({}, {}, {"lse": t(8, 6, dtype="float32"), "return_lse": True}, "output-mismatch"),
        ({}, {}, BY_HEAD | {"lse": t(8, 6, dtype="float32")}, ""),
        ({}, {}, BY_HEAD | {"lse": t(6, 8, dtype="float32")}, "output-mismatch"),
        ({}, {}, BY_HEAD | {"lse": t(8, 6, dtype="float32", stride=[1, 8])}, "not-contiguous"),
        ({}, {}, {"lse_layout": "HN", "lse": t(6, 8, dtype="float32")}, ""),
        (GRAPH | {"max_total_num_rows": 6}, {}, {}, ""),
        (GRAPH | {"max_total_num_rows": 5}, {}, {}, "wrapper-graph-plan"),
        ({"max_total_num_rows": 6}, {}, {}, "wrapper-graph-buffers"),
        ({"backend": "fa3"}, {}, {"q": half(8, 8, 64)}, "wrapper-rows-mismatch"),
        ({"backend": "cudnn"}, {"qo_indptr": ints([0, 512, 3072])}, {}, ""),
        ({"backend": "of-a-later-release"}, {"qo_indptr": ints([0, 512, 3072])}, {}, ""),
        ({"float_workspace_buffer": t(0, dtype="uint8", offset=8)}, {}, {}, ""),
        ({}, {"paged_kv_indptr": ints([0, 3, 2])}, {}, "lengths-not-cumulative"),
        ({}, {}, {"paged_kv_cache": {"tuple": [KEYS] * 3}}, "wrapper-cache-form"),
        ({}, {}, pair(half(4, 2, 16, 2, 64), KEYS), "wrapper-cache-form"),
        ({}, {}, pair(KEYS, half(4, 2, 16, 2, 64)), "wrapper-cache-form"),
        ({}, {}, cache(4, 2, 2048), "wrapper-cache-form"),
        ({}, {}, pair(KEYS, half(5, 16, 2, 64)), "key-value-mismatch"),
        ({}, {}, pair(KEYS, t(4, 16, 2, 64)), "mixed-dtypes"),
        ({}, {}, pair(KEYS, KEYS | {"device": "cpu"}), "tensor-on-host"),
        ({}, {}, {"q": half(6, 8, 64, device="cpu")}, "tensor-on-host"),
        ({}, {}, {"out": half(6, 8, 64, device="cpu")}, "tensor-on-host"),
        ({}, {}, {"q": half(6, 8, 32)}, "wrapper-shape-mismatch"),
        ({}, {}, pair(half(4, 16, 2, 32), KEYS), "wrapper-shape-mismatch"),
        ({}, ONE_TOKEN, cache(4, 2, 4, 64), "wrapper-shape-mismatch"),
        ({}, {}, {"out": half(8, 8, 64)}, "output-mismatch"),
        ({}, {}, {"lse": half(6, 8), "return_lse": True}, "output-mismatch"),
        ({}, {}, BY_HEAD | {"lse": half(8, 6)}, "output-mismatch"),
        ({"backend": "cudnn"}, {"paged_kv_last_page_len": ints([0, 5])}, cache(4, 2, 2048), ""),
    ],
)
def test_prefill(init, plan, run, rules):
    assert found(*steps(PREFILL, init, plan, run)) == rules


CORES, NEEDS_CORES = {"use_tensor_cores": True}, "wrapper-needs-tensor-cores"
DECODE_GRAPH = {"use_cuda_graph": True, "paged_kv_indptr_buffer": index(3), "paged_kv_indices_buffer": index(4)}
DECODE_BUFFERS = DECODE_GRAPH | {"paged_kv_last_page_len_buffer": index(2)}


@pytest.mark.parametrize(
    ("init", "plan", "run", "rules"),
    [
        ({}, {}, {}, ""),
        ({}, {"num_qo_heads": 10}, {"q": half(2, 10, 64)}, "wrapper-needs-tensor-cores"),
        (CORES, {"num_qo_heads": 10}, {"q": half(2, 10, 64)}, ""),
        ({}, {"q_len_per_req": 2}, {"q": half(4, 8, 64)}, "wrapper-needs-tensor-cores"),
        (CORES, {"q_len_per_req": 2}, {"q": half(4, 8, 64)}, ""),
        (CORES, {"q_len_per_req": 2}, {}, "wrapper-rows-mismatch"),
        ({}, {"fixed_split_size": 1}, {}, "wrapper-needs-tensor-cores"),
        ({"batch_invariant": True}, {"num_qo_heads": 10}, {"q": half(2, 10, 64)}, ""),
        ({}, {"num_qo_heads": 10, "use_token_head_sf": True}, {"kv_cache_sf": t(1)}, ""),
        ({}, {"last_page_len": ints([16, 0])}, {}, "wrapper-last-page-length"),
        ({}, {"indices": ints([3, 4, 0])}, {}, "wrapper-page-out-of-range"),
        ({}, {"data_type": "bfloat16"}, {"paged_kv_cache": t(4, 2, 16, 2, 64)}, ""),
        ({}, {"data_type": "bfloat16"}, BF16 | {"q": t(2, 8, 64)}, "wrapper-dtype-mismatch"),
        ({}, {"data_type": "bfloat16", "q_data_type": None}, BF16 | {"q": t(2, 8, 64)}, ""),
        ({}, {"head_dim": 128}, {}, "wrapper-shape-mismatch"),
        (DECODE_GRAPH, {}, {}, "wrapper-graph-buffers"),
        (DECODE_BUFFERS, {}, {}, ""),
        (DECODE_BUFFERS | {"paged_kv_indices_buffer": index(3)}, {}, {}, "wrapper-graph-plan"),
        (DECODE_BUFFERS, long(DECODE, "indices"), {}, ""),
        ({}, long(DECODE, "indices"), {}, "wrapper-index-form"),
        *[(init, long(DECODE), {}, "wrapper-index-form") for init in ({}, CORES)],
        *[({}, {"num_qo_heads": heads}, {"q": half(2, heads, 64)}, "") for heads in (12, 16)],
        ({}, {"kv_data_type": "float8_e4m3fn"}, {"paged_kv_cache": t(4, 2, 16, 2, 64, dtype="float8_e4m3fn")}, ""),
        ({}, {}, cache(2, 4, 16, 2, 64), "wrapper-cache-form"),
        ({}, {}, {"out": half(2, 8, 32)}, "output-mismatch"),
        (CORES, {"q_len_per_req": 2}, {"q": half(4, 8, 64), "q_len_per_req": 2}, ""),
        (CORES, {"q_len_per_req": 2}, {"q": half(4, 8, 64), "q_len_per_req": 1}, "wrapper-rows-mismatch"),
        *[(init, {}, {"q": half(4, 8, 64), "q_len_per_req": 2}, "wrapper-rows-mismatch") for init in ({}, CORES)],
        ({"backend": "cudnn"}, {}, cache(4, 2, 2048), ""),
    ],
)
def test_decode(init, plan, run, rules):
    assert found(*steps(DECODE, init, plan, run)) == rules


LEVEL_BUFFERS = {"use_cuda_graph": True, "paged_kv_last_page_len_buf_arr": [index(1), index(2)]}
LEVEL_BUFFERS |= dict.fromkeys(["qo_indptr_buf_arr", "paged_kv_indptr_buf_arr"], (index(2), index(3)))


def buffers(*sizes):
    given = LEVEL_BUFFERS | {"paged_kv_indices_buf_arr": tuple(map(index, sizes))}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}


@pytest.mark.parametrize(
    ("init", "plan", "run", "rules"),
    [
        ({}, {}, {}, ""),
        ({"num_levels": 3}, {}, {}, "wrapper-level-count"),
        ({}, {"paged_kv_indices_arr": [PAGES]}, {}, "wrapper-level-count"),
        ({}, {"qo_indptr_arr": [ints([0, 2]), ints([0, 1, 6])]}, {}, "wrapper-rows-mismatch"),
        ({}, {"paged_kv_last_page_len": [ints([0]), LAST]}, {}, "wrapper-last-page-length"),
        ({}, {"paged_kv_indices_arr": [ints([4]), PAGES]}, {}, "wrapper-page-out-of-range"),
        ({}, {}, BF16, "wrapper-dtype-mismatch"),
        (buffers(1, 4), {}, {}, ""),
        (buffers(1, 3), {}, {}, "wrapper-graph-plan"),
        ({}, {"paged_kv_indptr_arr": [OFFSETS]}, {}, "wrapper-level-count"),
        ({}, {"paged_kv_last_page_len": [ints([16]), LAST, LAST]}, {}, "wrapper-level-count"),
        ({}, {"num_qo_heads": 7}, {"q": half(6, 7, 64)}, "heads-not-divisible"),
        ({}, long(CASCADE), {}, "wrapper-index-int64?"),
        ({}, long(CASCADE, "paged_kv_indices_arr"), {}, "wrapper-index-form"),
        ({}, {"kv_data_type": "float8_e4m3fn"}, {}, "wrapper-dtype-mismatch"),
        ({}, {}, cache(2, 4, 16, 2, 64), "wrapper-cache-form"),
        ({}, {}, {"q": half(6, 4, 64)}, "wrapper-shape-mismatch"),
    ],
)
def test_cascade(init, plan, run, rules):
    assert found(*steps(CASCADE, init, plan, run)) == rules


@pytest.mark.parametrize(
    ("init", "rules"),
    [
        ({"kv_layout": "nhd"}, "wrapper-layout"),
        *[(buffers(1, 4) | {name: None}, "wrapper-graph-buffers") for name in typed(buffers(1, 4), "int32")],
        *[(buffers(1, 4) | {name: [index(2)]}, "wrapper-level-count") for name in typed(buffers(1, 4), "int32")],
        (buffers(1, 4) | {"paged_kv_last_page_len_buf_arr": [index(1), index(3)]}, "wrapper-graph-buffers"),
        (buffers(1, 4) | {"qo_indptr_buf_arr": [index(2), index(4)]}, "wrapper-graph-buffers"),
    ],
)
def test_cascade_constructor(init, rules):
    assert found(steps(CASCADE, init)[0]) == rules


@pytest.mark.parametrize(
    "changes",
    [
        {"paged_kv_indptr_buf": None},
        {"paged_kv_indices_buf": None},
        {"paged_kv_last_page_len_buf": index(3)},
        {"qo_indptr_buf": index(4)},
    ],
)
def test_the_constructor_refuses_buffers_that_do_not_agree(changes):
    assert found(steps(PREFILL, GRAPH | changes)[0]) == "wrapper-graph-buffers"


def test_a_negative_page_is_found_before_the_run():
    assert found(*steps(PREFILL, plan={"paged_kv_indices": ints([3, -1, 1])})[:2]) == "wrapper-page-out-of-range"


@pytest.mark.parametrize(
    ("wrapper", "plan", "run", "result"),
    [
        (PREFILL, {}, {}, "float16[6, 8, 64]"),
        (PREFILL, {"o_data_type": "bfloat16"}, {"return_lse": True}, "bfloat16[6, 8, 64] float32[6, 8]"),
        (PREFILL, {"head_dim_vo": 128}, BY_HEAD | pair(KEYS, half(4, 16, 2, 128)), "float16[6, 8, 128] float32[8, 6]"),
        (DECODE, {}, {"return_lse": True}, "float16[2, 8, 64] float32[2, 8]"),
        (CASCADE, {}, {}, "float16[6, 8, 64]"),
    ],
)
def test_results(wrapper, plan, run, result):
    assert returned(*steps(wrapper, {}, plan, run)) == result


@pytest.mark.parametrize("wrapper", [PREFILL, DECODE])
@pytest.mark.parametrize(("init", "run"), [({"backend": "trtllm-gen"}, {}), ({}, {"kv_cache_sf": t(1)})])
def test_other_backends_and_scaled_caches_are_said_to_be_unchecked(wrapper, init, run):
    outcome = judge(*steps(wrapper, init, run=run | {"paged_kv_cache": t(4, 2, 16, 2, 32, dtype="uint8")}))
    assert outcome.findings == []
    assert outcome.skipped["remaining-rules"].endswith("no contract")


def test_the_workspace_was_once_taken_at_any_address():
    init = steps(PREFILL, {"float_workspace_buffer": t(2**27, dtype="uint8", offset=8)})[0]
    verdicts = [found(init, versions={"flashinfer": v}) for v in ("0.6.14", "0.6.15")]
    assert verdicts == ["", "wrapper-workspace-misaligned"]


@pytest.mark.parametrize(("rows", "rules"), [(5, "wrapper-rows-mismatch"), (6, "")])
def test_no_release_takes_too_few_rows(rows, rules):
    assert found(*steps(PREFILL, run={"q": half(rows, 8, 64)}), versions={"flashinfer": "0.6.6"}) == rules


def test_in_a_graph_the_first_plan_fixes_the_tokens_of_a_request():
    init, first, _ = steps(DECODE, DECODE_BUFFERS | CORES)
    assert found(init, first, steps(DECODE, plan={"q_len_per_req": 2})[1]) == "wrapper-graph-plan"


@pytest.mark.parametrize("package", ["flashinfer", "flashinfer-python"])
def test_padding_rows_were_once_let_through(package):
    padded = steps(PREFILL, run={"q": half(8, 8, 64)})
    assert [found(*padded, versions={package: v}) for v in ("0.6.6", "0.6.7")] == ["", "wrapper-rows-mismatch"]


def test_plain_decode_came_to_take_groups_of_16():
    grouped = steps(DECODE, plan={"num_qo_heads": 32}, run={"q": half(2, 32, 64)})
    assert [found(*grouped, versions={"flashinfer": v}) for v in ("0.7.0", "0.7.1")] == [NEEDS_CORES, ""]
    assert found(*grouped) == ""


@pytest.mark.parametrize(
    ("backend", "version", "rules"),
    [("auto", "0.7.1", NEEDS_CORES), ("auto", "0.7.2", ""), ("fa2", "0.7.2", NEEDS_CORES)],
)
def test_several_tokens_may_go_to_cudnn(backend, version, rules):
    plan = {"q_len_per_req": 2, "head_dim": 128, "num_qo_heads": 24}
    calls = steps(DECODE, {"backend": backend}, plan, {"q": half(4, 24, 128)} | cache(4, 2, 16, 2, 128))
    assert found(*calls, versions={"flashinfer": version}) == rules


def test_declared_rows_replace_those_of_the_first_plan():
    init = steps(PREFILL, GRAPH | {"max_total_num_rows": 7})[0]
    assert found(init, *(steps(PREFILL, plan={"qo_indptr": ints([0, 1, n])})[1] for n in (2, 7))) == ""


def test_in_a_graph_the_first_plan_bounds_the_rows():
    def plans(*rows):
        return [steps(PREFILL, plan={"qo_indptr": ints([0, 1, n])})[1] for n in rows]

    init = steps(PREFILL, GRAPH)[0]
    assert (found(init, *plans(6, 2, 6)), found(init, *plans(6, 7))) == ("", "wrapper-graph-plan")


def test_a_case_names_its_wrapper_or_means_the_latest():
    init, plan, run = steps(PREFILL)
    other = steps(PREFILL, plan={"qo_indptr": ints([0, 1, 2])})[1]
    on_first = call(run["op"], run["kwargs"] | {"self": {"result_of": 0}})
    assert found(init, plan, init, other, on_first) == ""
    assert found(init, plan, init, other, run) == found(plan, other, run) == "wrapper-rows-mismatch"
    assert found(plan, steps(PREFILL, run=cache(4, 2, 2, 16, 64))[2]) == ""
    assert judge(init, run).skipped["wrapper-rows-mismatch"] == "the latest plan was not seen"

"""Guards follow FlashInfer's wrappers from their construction to each run."""

import gc
import json
import types
import weakref

import pytest
import torch

from shapecheck import guard
from shapecheck.cases.replay import replay
from shapecheck.core.values import method_calls
from tests.helpers import broken


@pytest.fixture
def wrapper_class(module):
    class BatchDecodeWithPagedKVCacheWrapper:
        def __init__(self, float_workspace_buffer, kv_layout="NHD"):
            self._plan_info = None

        def plan(self, indptr, indices, last_page_len, num_qo_heads, num_kv_heads, head_dim, page_size, *args, **more):
            if head_dim == 3:
                raise RuntimeError("no such kernel")
            self._plan_info = [len(last_page_len)]

        begin_forward = plan

        def run(self, q, paged_kv_cache, *args, window_left=None):
            return q

        def forward(self, q, paged_kv_cache):
            return self.run(q, paged_kv_cache)

    module("flashinfer", BatchDecodeWithPagedKVCacheWrapper)
    return BatchDecodeWithPagedKVCacheWrapper


def batch(size, width=64):
    return torch.arange(size + 1).int(), torch.arange(size).int(), torch.ones(size).int(), 8, 2, width, 16


def inputs(size):
    return torch.zeros(size, 8, 64).half(), torch.zeros(4, 2, 16, 2, 64).half()


def workspace():
    return torch.zeros(64, dtype=torch.uint8)


def test_guards_judge_a_run_by_the_latest_plan_of_its_own_wrapper(wrapper_class):
    with guard():
        one, two = wrapper_class(workspace()), wrapper_class(workspace(), "HND")
        one.plan(*batch(3))
        one.begin_forward(*batch(2), "NONE", 7)
        two.plan(*batch(3))
        one.run(*inputs(2), window_left=7)
        assert broken(one.forward, *inputs(3)) == ["wrapper-rows-mismatch"]
        assert broken(two.run, *inputs(3)) == ["wrapper-layout"]


def test_a_plan_that_was_not_seen_is_not_held_against_a_run(wrapper_class, counts):
    wrapper = wrapper_class(workspace())
    wrapper.plan(*batch(2))
    with guard():
        wrapper.run(*inputs(2))
        wrapper.plan(*batch(2))
        assert broken(wrapper.run, *inputs(3))
        wrapper._plan_info = [3]  # As fast_decode_plan does.
        wrapper.run(*inputs(3))
        wrapper.plan(*batch(2))
    wrapper.plan(*batch(4))
    with guard():
        wrapper.run(*inputs(4))
    assert counts().skipped["wrapper-rows-mismatch", "the latest plan was not seen"] == 3


def test_a_plan_that_raised_is_not_remembered(wrapper_class):
    with guard():
        wrapper = wrapper_class(workspace())
        wrapper.plan(*batch(2))
        assert broken(wrapper.plan, *batch(3)[:3], 7, 2, 64, 16) == ["heads-not-divisible"]
        assert broken(wrapper.run, *inputs(3)) == ["wrapper-rows-mismatch"]
        with pytest.raises(RuntimeError):
            wrapper.plan(*batch(3, width=3))
        wrapper.run(*inputs(2))


def test_a_replaced_workspace_is_not_judged_by_the_constructor(wrapper_class, counts):
    with guard():
        wrapper = wrapper_class(workspace())
        wrapper._float_workspace_buffer = workspace()
        wrapper.plan(*batch(2))
    assert counts().skipped["workspace-too-small", "the latest __init__ was not seen"]


def test_guards_keep_the_metadata_of_an_mla_plan(module):
    class BatchMLAPagedAttentionWrapper:
        def __init__(self, float_workspace_buffer):
            pass

        def plan(self, **options):
            self._plan_info = []

        def run(self, *, query, kv_cache):
            return query

    module("flashinfer", BatchMLAPagedAttentionWrapper)
    offsets, pages, key_lengths = batch(2)[:3]
    metadata = types.SimpleNamespace(
        qo_indptr=offsets, kv_indptr=offsets, kv_indices=pages, kv_len_arr=key_lengths, block_tables=None
    )
    model = {"num_heads": 4, "head_dim_ckv": 512, "head_dim_kpe": 64, "page_size": 1}
    with guard():
        wrapper = BatchMLAPagedAttentionWrapper(torch.empty(2**20, dtype=torch.uint8))
        wrapper.plan(metadata=metadata, q_data_type=torch.half, kv_data_type=torch.half, **model)
        query, cache = torch.zeros(2, 4, 576).half(), torch.zeros(2, 1, 576).half()
        wrapper.run(query=query, kv_cache=cache)
        assert broken(lambda: wrapper.run(query=query[:1], kv_cache=cache)) == ["wrapper-rows-mismatch"]
        assert broken(lambda: wrapper.run(query=query, kv_cache=cache[:1])) == ["wrapper-page-out-of-range"]


def test_nothing_is_kept_alive(wrapper_class):
    with guard():
        given = [workspace(), *batch(2)]
        wrapper = wrapper_class(given[0])
        wrapper.plan(*given[1:])
        tensors, key = list(map(weakref.ref, given[:4])), id(wrapper)
        assert method_calls.calls_on(wrapper)[0].arguments["float_workspace_buffer"].values is None
        del given
        gc.collect()
        assert [tensor() for tensor in tensors] == [None] * 4
        del wrapper
        gc.collect()
        assert key not in method_calls._memories


def test_saved_cases_hold_the_constructor_and_the_plan(wrapper_class, project):
    project.configure('cases = "saved"')
    with guard():
        wrapper = wrapper_class(workspace(), "HND")
        wrapper.plan(*batch(5))
        rules = broken(wrapper.run, *inputs(5))
        assert broken(wrapper_class, workspace()[3:]) == ["wrapper-workspace-misaligned"]
    construction, run = sorted((project.path / "saved").iterdir())
    assert [c["op"].rpartition(".")[2] for c in json.loads(run.read_text())["calls"]] == ["__init__", "plan", "run"]
    assert [f.rule for f in replay(run).findings] == rules == ["wrapper-layout", "wrapper-page-out-of-range"]
    assert [replay(path).difference() for path in (construction, run)] == [None, None]


def test_guards_keep_the_levels_of_a_cascade_and_its_first_plan(module, project):
    class MultiLevelCascadeAttentionWrapper:
        def __init__(self, *args):
            self._batch_prefill_wrappers = [types.SimpleNamespace(_plan_info=None)]

        def plan(self, *args):
            self._batch_prefill_wrappers[0]._plan_info = []

        def run(self, q, paged_kv_cache):
            return q

        forward = run

    def plan(rows):
        wrapper.plan([torch.tensor([0, rows]).int()], *([array] for array in batch(1)[:3]), 8, 2, 64, 16)

    module("flashinfer", MultiLevelCascadeAttentionWrapper)
    project.configure('cases = "saved"')
    with guard():
        held = [[torch.zeros(size).int()] for size in (2, 2, 1, 1)]
        wrapper = MultiLevelCascadeAttentionWrapper(1, workspace(), "NHD", True, *held)
        for rows in (6, 2, 5):
            plan(rows)
        assert broken(plan, 7) == ["wrapper-graph-plan"]
        assert broken(wrapper.forward, *inputs(6)) == ["wrapper-rows-mismatch"]
        wrapper._batch_prefill_wrappers[0]._plan_info = []
        wrapper.run(*inputs(6))
    saved = [[finding.rule for finding in replay(path).findings] for path in sorted((project.path / "saved").iterdir())]
    assert saved == [["wrapper-graph-plan"], ["wrapper-rows-mismatch"]]

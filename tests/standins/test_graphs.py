import pytest
import torch

from tests.helpers import broken
from tests.standins.oracle import attention, close, int32, noise, paged

SIZES = {"num_heads": 4, "num_key_value_heads": 2, "block_size": 128}


class Decode:
    def __init__(self):
        self.query, self.keys = noise(1, 1, 256), noise(9, 2, 64)
        cache, self.table = paged([self.keys])
        self.tensors, self.cache = (self.query, cache.flatten(2), cache.flatten(2)), cache
        self.out = [torch.empty_like(self.query), torch.empty(1)]

    def expected(self, length):
        return attention(self.query.view(1, 4, 64), self.keys[:length], self.keys[:length])[0].view(1, 1, 256)

    def old(self, npu, lengths):
        return npu.npu_incre_flash_attention(
            *self.tensors, actual_seq_lengths=lengths, block_table=self.table, scale_value=0.125, **SIZES
        )

    def new(self, npu, lengths):
        return npu.npu_fused_infer_attention_score.out(
            *self.tensors, actual_seq_lengths_kv=lengths, block_table=self.table, scale=0.125, out=self.out, **SIZES
        )


def test_capturing_the_old_kernel_is_refused(npu):
    with torch.npu.graph(torch.npu.NPUGraph()):
        assert broken(Decode().old, npu, [3]) == ["lengths-frozen-in-graph"]
    assert not torch.npu.is_current_stream_capturing()


def test_the_old_kernel_replays_stale_lengths(npu, monkeypatch):
    monkeypatch.setenv("SHAPECHECK_IGNORE", "lengths-frozen-in-graph")
    step, graph, lengths = Decode(), torch.npu.NPUGraph(), [3]
    with torch.npu.graph(graph):
        torch.npu.graph_task_group_begin(None)
        out = step.old(npu, lengths)
        handle = torch.npu.graph_task_group_end(None)
    lengths[0] = 9
    step.query.normal_()
    graph.replay()
    close(out, step.expected(3))
    torch.npu.graph_task_update_begin(None, handle)
    with pytest.raises(RuntimeError, match="cannot be updated"):
        step.old(npu, lengths)


@pytest.mark.parametrize("update_first", [True, False])
def test_an_update_gives_new_lengths(npu, update_first):
    step, graph, stream, event = Decode(), torch.npu.NPUGraph(), torch.npu.Stream(), torch.npu.ExternalEvent()
    hidden = noise(1, 1, 256)
    with torch.npu.graph(graph):
        step.query.copy_(hidden * 2)
        event.wait(stream)
        event.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        step.new(npu, [3])
        handle = torch.npu.graph_task_group_end(stream)
        projected = step.out[0].view(-1) + 1

    def update(length):
        torch.npu.graph_task_update_begin(stream, handle)
        step.new(npu, [length])
        torch.npu.graph_task_update_end(stream)
        event.record(stream)

    for length in (9, 5):
        hidden.normal_()
        for action in [lambda n=length: update(n), graph.replay][:: 1 if update_first else -1]:
            action()
        torch.npu.synchronize()
        assert torch.equal(step.query, hidden * 2)
        close(projected, step.expected(length).view(-1) + 1)
    graph.replay()
    with pytest.raises(RuntimeError, match="would hang"):
        torch.npu.synchronize()


def test_host_tensors_freeze_and_device_tensors_do_not(npu):
    step, graph, lengths = Decode(), torch.npu.NPUGraph(), int32([3])
    out = torch.empty(1, 4, 64, dtype=torch.bfloat16)
    with torch.npu.graph(graph):
        npu._npu_paged_attention(
            step.query.view(1, 4, 64), step.cache, step.cache, 2, 4, 0.125, step.table, lengths, out
        )
    lengths[0] = 9
    graph.replay()
    close(out.view(1, 1, 256), step.expected(3))
    step.table[0, 0] = 77
    assert broken(graph.replay) == ["block-id-out-of-range"]

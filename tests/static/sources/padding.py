"""vllm-ascend#5397 in other words and other shapes."""

import enum
from dataclasses import dataclass

import torch
import torch_npu as vendor
from torch_npu import npu_fused_infer_attention_score as fused
from vllm.attention.backends.abstract import AttentionImpl as Base


class Phase(enum.Enum):
    FRESH = 0
    CACHED = 1


@dataclass
class Step:
    phase: Phase
    ends: list
    totals: list
    table: torch.Tensor
    real: int = 0


class StepMetadataBuilder:
    def build(self, prefix, batch):
        starts = batch.query_start_loc_cpu[: batch.num_reqs + 1]
        totals = batch.seq_lens_cpu.tolist()
        return Step(batch.phase, starts[1:].tolist(), totals, batch.block_table_tensor, batch.num_actual_tokens)


class ThroughHelper(Base):
    def operands(self, a, b, step):
        if step.phase is Phase.FRESH:
            return a, b, None, step.ends
        return self.keys, self.values, step.table, step.totals

    def forward(self, layer, x, y, z, cache, step):
        y, z, table, totals = self.operands(y, z, step)
        options = {"input_layout": "TND", "block_table": table, "block_size": 128, "scale": self.scale}
        options.update(actual_seq_lengths=step.ends, actual_seq_lengths_kv=totals, num_heads=self.heads)
        return fused(x[: step.real], y, z, **options)  # error: kv-length-mismatch


class CutOnThatPath(ThroughHelper):
    def forward(self, layer, x, y, z, cache, step):
        y, z, table, totals = self.operands(y, z, step)
        if step.phase == Phase.FRESH:
            y, z = (part[: step.ends[-1]] for part in (y, z))
        lengths = {"actual_seq_lengths": step.ends, "actual_seq_lengths_kv": totals}
        return fused(x[: step.real], y, z, input_layout="TND", block_table=table, block_size=128, scale=0.1, **lengths)


def packed(q, k, v, q_ends, k_ends):
    return dict(query=q, key=k, value=v, actual_seq_lengths=q_ends, actual_seq_lengths_kv=k_ends, input_layout="TND", scale=0.1)


class Variations(Base):
    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output=None):
        n, ends = attn_metadata.real, attn_metadata.ends
        fused(**packed(query[:n], key[:n], value[:n], ends, ends))
        fused(**packed(query, key[:n], value[:n], ends, ends))  # error: query-length-mismatch
        fused(**packed(query[:n], key[:n], value, ends, ends))  # error: key-value-mismatch
        fused(**packed(query[:n], key[:n], value[:n], ends, [0, *ends]))  # error: length-count-mismatch
        fused(**packed(query, key[:n], value[:n], ends, ends))  # shapecheck: ignore[query-length-mismatch]
        fused(**packed(query[:n], self.unknown(key), self.unknown(value), ends, ends))
        if query.shape[0] == n:
            fused(**packed(query, key, value, ends, ends))
        if self.is_unpadded(query):
            fused(**packed(query, key, value, ends, ends))
        if query.shape[0] == self.expected_rows:
            fused(**packed(query, key, value, ends, ends))


class InGraph(Base):
    def forward(self, layer, query, key, value, kv_cache, attn_metadata):
        torch.npu.graph_task_group_begin(self.stream)
        fused(**packed(query, key, value, attn_metadata.ends, attn_metadata.ends))
        torch.npu.graph_task_group_end(self.stream)


def expects_padding(q, k, v, ends, out):
    out[: ends[-1]] = q[: ends[-1]]
    return vendor.npu_fused_infer_attention_score(**packed(q, k, v, ends, ends))  # error: query-length-mismatch


def knows_nothing_of_its_siblings(q, k, v, ends):
    return vendor.npu_fused_infer_attention_score(**packed(q[: ends[-1]], k, v, ends, ends))


class DecodeState(Base):
    def forward(self, layer, query, key, value, kv_cache, attn_metadata):
        n, ends = attn_metadata.real, attn_metadata.ends
        one_each = torch.ones(len(ends), dtype=torch.int32).cumsum(0).tolist()
        if attn_metadata.phase == self.states.DecodeOnly:
            fused(**packed(query[:n], key[:n], value[:n], one_each, ends))
        else:
            fused(**packed(query[:n], key[:n], value[:n], one_each, ends))  # error: query-length-mismatch


def copes_with_no_offsets(q, k, v, offsets):
    flat = offsets.view(-1).tolist()
    ends = flat[1:] if flat else flat
    return fused(**packed(q, k, v, ends, ends))


class NothingCached(Base):
    def forward(self, layer, query, key, value, kv_cache, attn_metadata):
        n, ends = attn_metadata.real, attn_metadata.ends
        key_ends = torch.tensor(attn_metadata.totals).cumsum(0).tolist()
        if attn_metadata.phase == self.states.PrefillNoCache:
            fused(**packed(query[:n], key[:n], value[:n], ends, key_ends))
        else:
            fused(**packed(query[:n], key[:n], value[:n], ends, key_ends))  # error: kv-length-mismatch

"""The features that vllm-ascend adds to vLLM's, and the combinations of them that are swept."""

from typing import Any

FACTORS = """
|w8a8|w8a8-attention|w8a8-mix|w8a8-dynamic|w8a16|w4a4|flatquant|w4a8|w4a16\
|w8a8-fp8|mxfp8|mxfp4|w4a8-mxfp|w4a16-mxfp|c8
|eplb|expert-map|shifted-map |redundant |older-cann
|shared-dp|shared-overlap|fused-mc2|prefill-mc2|dsa-cp|reduce-sample|block-verify|nz|one-stream|paged
|split-head|split-mlp|split-embedding|split-output |int8-index|int8-latent|block-store|nz-cache |a3|a5"""
# A family to a line. Most have chunked prefill, as a server does unless told otherwise.
FAMILIES = """
eager|decode-graph chunked tp2|pp2|tp2+dcp+one-kv-head |eagle3 |async
eager+chunked+tp2+pp2|decode-graph+chunked+tp4+reduce-sample
eager|decode-graph chunked+moe |tp2+ep|dp2+ep |routes
eager+tp2+ep+eplb|piecewise+tp2|eager+dp2+ep+routes+split-head|eager+tp2+ep+shifted-map chunked+moe
eager+tp2+eplb+redundant|decode-graph+dp2|eager+tp2+dp2+routes chunked+moe+wide+ep+a3
eager|decode-graph chunked+mla |mtp |tp2+dcp |async+prefix
eager+mtp+tp2+dcp|piecewise+mtp+preempt|eager+mtp+pp2|eager+mtp+pp2+async+drafts1|eager+fp16+six-heads+yarn chunked+mla
eager+mtp+expert-map+redundant|decode-graph+shared-dp|eager+fused-mc2+w8a8-dynamic chunked+mla+wide+tp2+ep+a3
eager|decode-graph+odd-size chunked+sparse |mtp
decode-graph+odd-size+mtp+dsa-cp|eager+dcp+interleave+prefix|eager+dcp chunked+sparse+tp2
eager+long sparse+int8-index|moe
eager+int8-latent|eager+w8a8-dynamic+int8-index chunked+sparse
eager+one-stream|decode-graph+async|eager+dsa-cp chunked+compressed+tp2
eager+one-stream|eager|eager+dsa-cp chunked+compressed+tp2+w8a8-dynamic
eager+w8a8-attention|eager+block-store|eager+tp2+dsa-cp+w8a8-dynamic+int8-latent chunked+sparse
eager+w8a8-attention|decode-graph+nz-cache|decode-graph+dp2+ep+split-output chunked+mla+decode-node
eager+mtp+tight+decode-node+split-embedding|decode-graph+mtp|decode-graph+split-mlp chunked+mla+dp2+ep
eager+drafts1|eager+async|eager+dsa-cp chunked+compressed+tp2+mtp
eager+chunked|eager+w8a8-dynamic moe+tp2+dp2+ep
eager+dp2+w8a8-dynamic+prefill-mc2|eager+tp2+w4a8 moe+wide+ep+a3
eager+chunked+hybrid+older-cann
eager+tp2+dflash|eager+dspark chunked+qwen
eager|decode-graph chunked+hybrid |mtp
eager+hybrid+prefix+tp2+dcp+one-kv-head|eager+hybrid+tp2+dcp+one-kv-head|piecewise+hybrid-dense+prefix+mtp chunked
eager|decode-graph chunked+sinks
eager|decode-graph chunked+qwen+head128+c8
eager|decode-graph chunked+qwen dflash|draft-model |tight
eager+medusa|eager+async+ngram-gpu|decode-graph+eagle3+eager-drafter|decode-graph+paged+qwen+head128+bf16 chunked
eager+chunked+eagle+unpadded|eager+chunked+ngram+block-verify|eager+block256
eager+lora|piecewise+lora+tp2|eager+lora128
eager+w8a8+tp2|piecewise+w8a8-dynamic|eager+w8a16|eager+w4a4 odd-width
eager+w8a8-mix|eager+flatquant|eager+moe+w4a8+nz|eager+moe+w4a16|eager+moe+w8a8-dynamic+tp2+ep+eplb
eager+moe+w8a8-dynamic|decode-graph+mla+w8a8-dynamic+shared-overlap+six-heads
eager+a5+odd-width mxfp8|mxfp4|w8a8-fp8
eager+a5 mla+mxfp8+shared-overlap|moe+mxfp4|mla+w4a8-mxfp|moe+w4a16-mxfp|moe+w8a8-fp8
decode-graph+eagle3+eager-drafter|eager+mla+mtp|eager+sparse+int8-index|eager+hybrid chunked+a5
"""
SECOND_RUNNER = """
eager|decode-graph chunked+async |eagle3|moe+tp2+ep
eager+chunked mla|mla+mtp|hybrid|dflash+qwen|compressed+tp2|moe+dp2+ep
piecewise+pp2|decode-graph+dspark+qwen chunked
"""
_RECOMPUTING = {"scheduler_config": {"recompute_scheduler_enable": True}}
# The features that are entries of `additional_config`.
SWITCHES: dict[str, dict[str, Any]] = {
    "shared-dp": {"enable_shared_expert_dp": True},
    "shared-overlap": {"multistream_overlap_shared_expert": True},
    "fused-mc2": {"enable_fused_mc2": 1},
    "dsa-cp": {"enable_dsa_cp": True},
    "reduce-sample": {"enable_reduce_sample": True},
    "block-verify": {"rejection_sampler_config": {"enable_block_verify": True}},
    "nz": {"weight_nz_mode": 2},
    "one-stream": {"multistream_dsv4_dsa_overlap": False},
    "int8-index": {"enable_sparse_li_c8": True},
    "int8-latent": {"enable_sparse_sfa_c8": True},
    "split-head": {"finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}},
    "split-mlp": {"finegrained_tp_config": {"mlp_tensor_parallel_size": 2}},
    "split-embedding": {"finegrained_tp_config": {"embedding_tensor_parallel_size": 2}, **_RECOMPUTING},
    "split-output": {"finegrained_tp_config": {"oproj_tensor_parallel_size": 2}, **_RECOMPUTING},
    "nz-cache": {"enable_kv_nz": True},
    "prefill-mc2": {"enable_prefill_mc2": True},
    "block-store": {"enable_sparse_li_c8": True, "c8_enable_reshape_optim": True},
    "paged": {"pa_shape_list": [1, 2, 4]},
}

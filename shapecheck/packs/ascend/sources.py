"""What the Ascend rules rest on."""

DOC = "doc: Ascend/op-plugin 517f2e7, docs/zh/custom_APIs/torch_npu"
META = "source: Ascend/op-plugin 517f2e7, op_plugin/python/meta/_meta_registrations.py"
SCHEMA = "source: Ascend/op-plugin 517f2e7, op_plugin/config/op_plugin_functions.yaml"
PROMPT = "source: ops-transformer c29bc10, prompt_flash_attention_tiling.cpp"
INCRE = "source: ops-transformer c29bc10, incre_flash_attention_tiling.cpp and its checks"
FUSED = "source: ops-transformer c29bc10, fused_infer_attention_score_tiling.cpp and its checks"

"""Where the tensors of a CANN operator must be. The ATB kernels differ: they read some lengths on the host."""

from shapecheck import Rule

ON_NPU = Rule(
    "tensor-not-on-npu",
    "every tensor of this call must be on the NPU, lengths and slots included",
    hint="pass the device copy, not the one kept for the scheduler",
    source="source: Ascend/op-plugin 517f2e7, op_plugin/utils/op_api_common.h",
    messages=("Expected NPU tensor, please check whether the input tensor device is correct",),
)

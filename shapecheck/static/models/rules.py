"""The rules of plain torch and NumPy operations."""

from shapecheck.core.base.rules import Rule

BROADCAST = Rule("broadcast-mismatch", "", hint="look for a missing slice, unsqueeze or transpose")
ASSIGNMENT = Rule("assignment-mismatch", "", hint="slice both sides to the same rows")
AXIS = Rule("axis-out-of-range", "", hint="count the axes of the tensor at this point")
INDEX = Rule("index-out-of-range", "", hint="check the index against the size of its axis")
RESHAPE = Rule("reshape-mismatch", "", hint="the new sizes must multiply to the number of elements")
VIEW = Rule("view-of-strided", "", hint="use reshape, or call contiguous first")
JOIN = Rule("concatenation-mismatch", "", hint="the parts must agree on every other axis")
SPLIT = Rule("split-mismatch", "", hint="the sizes must add up to the axis")
PRODUCT = Rule("contraction-mismatch", "", hint="transpose or regroup one side so that the summed axes agree")
LAYER = Rule("layer-input-mismatch", "", hint="give the layer the sizes that the code before it produces")
PATTERN = Rule("pattern-mismatch", "", hint="name each axis of the tensor, and give the sizes of the parts")
DTYPES = Rule("operand-dtypes", "", hint="cast one side")
SIZE = Rule("negative-size", "", hint="clamp the size at 0")
DOMAIN = Rule("logarithm-domain", "", hint="clamp the value at 1 first")
UNIT = Rule("token-offset-as-request", "", "warning", hint="cut per-request tensors at a count of requests")
QUADRATIC = Rule(
    "quadratic-allocation",
    "",
    "warning",
    hint="build only the part that the kernel reads, or a fixed tile that it reuses",
)

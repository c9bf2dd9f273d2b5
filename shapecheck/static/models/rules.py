"""The rules of plain torch and NumPy operations."""

from shapecheck.core.base.rules import Rule

BROADCAST = Rule(
    "broadcast-mismatch",
    "the shapes of the operands broadcast together",
    hint="look for a missing slice, unsqueeze or transpose",
)
ASSIGNMENT = Rule(
    "assignment-mismatch", "a value fits the place that it is written to", hint="slice both sides to the same rows"
)
AXIS = Rule(
    "axis-out-of-range", "a tensor has each axis that is named", hint="count the axes of the tensor at this point"
)
INDEX = Rule("index-out-of-range", "an index lies inside its axis", hint="check the index against the size of its axis")
RESHAPE = Rule(
    "reshape-mismatch",
    "a new shape has as many elements as the old",
    hint="the new sizes must multiply to the number of elements",
)
VIEW = Rule("view-of-strided", "a view needs strides that allow it", hint="use reshape, or call contiguous first")
JOIN = Rule(
    "concatenation-mismatch",
    "joined tensors differ only along the joined axis",
    hint="the parts must agree on every other axis",
)
SPLIT = Rule("split-mismatch", "the sizes of the parts add up to the axis", hint="the sizes must add up to the axis")
PRODUCT = Rule(
    "contraction-mismatch",
    "the summed axes of a product agree",
    hint="transpose or regroup one side so that the summed axes agree",
)
LAYER = Rule(
    "layer-input-mismatch",
    "a layer's input has the sizes that it was built for",
    hint="give the layer the sizes that the code before it produces",
)
PATTERN = Rule(
    "pattern-mismatch",
    "a tensor fits its einops pattern",
    hint="name each axis of the tensor, and give the sizes of the parts",
)
DTYPES = Rule("operand-dtypes", "the operands of a product have one dtype", hint="cast one side")
SIZE = Rule("negative-size", "no size is negative", hint="clamp the size at 0")
DOMAIN = Rule("logarithm-domain", "a logarithm is taken of a positive number", hint="clamp the value at 1 first")
UNIT = Rule(
    "token-offset-as-request",
    "a tensor with a row for each request is cut at a count of requests",
    "warning",
    hint="cut per-request tensors at a count of requests",
)
QUADRATIC = Rule(
    "quadratic-allocation",
    "no tensor has two axes that grow with the number of tokens",
    "warning",
    hint="build only the part that the kernel reads, or a fixed tile that it reuses",
)

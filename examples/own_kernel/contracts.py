from jaxtyping import Float

from shapecheck import Rule, contract_for, require
from shapecheck.vocabulary import Array, non_decreasing, tensor

ORDER = Rule("ends-decrease", "ends are cumulative", hint="take the running sum of the lengths")
ROWS = Rule("rows-uncovered", "the segments cover every row", hint="slice off the padding")


@contract_for("torch.ops.pooling.segment_sum")
def segment_sum(rows: Float[Array, "T D"], ends: list[int]):
    require(non_decreasing(ends), ORDER)
    require(rows.shape[0] == ends[-1], ROWS)
    return tensor((len(ends), rows.shape[1]), rows.dtype)

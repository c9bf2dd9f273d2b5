from shapecheck import Rule, contract_for, require
from shapecheck.vocabulary import lengths

ROWS = Rule("own-rows", "the offsets cover the rows")


@contract_for("own_kernels.scan")
def scan(x, offsets, reverse=False):
    if not reverse:
        require(x.shape[0] == lengths(offsets)[-1], ROWS)

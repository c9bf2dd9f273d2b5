"""The list that says which rows belong to which expert."""

from shapecheck import Rule, require
from shapecheck.packs.ascend.placement import ON_NPU
from shapecheck.packs.common import rules as common
from shapecheck.vocabulary import Array, dtype, each_at_least, lengths, non_decreasing, on_device

SOURCE = "source: ops-transformer c29bc10, aclnn_grouped_matmul.cpp"

GROUP_LIST = Rule(
    "group-list-form",
    "group_list is an int64 tensor with one entry for each expert of the weight, and at most 1,024",
    hint="count this rank's experts alone, redundant ones included, and leave out a leading zero",
    source=SOURCE,
    messages=(
        "161002",
        "EZ1001",
        "size of groupList(tensor) ... should be equal to",
        "Only int64 is supported for groupList",
        "size of groupList can not be 0",
        "groupListOptional(tensor) is required",
    ),
)
GROUP_ROWS = Rule(
    "groups-beyond-rows",
    "the groups must lie within the rows of x",
    hint="group_list_type is 0 for running sums and 1 for counts; rows past the last group may be padding",
    source="doc: Ascend/op-plugin 517f2e7, torch_npu-npu_grouped_matmul.md; the kernel does not check it",
    messages=("the last value of group list(...) must equal with x shape",),
)


def check_groups(group_list: Array, group_list_type: int, experts: int, rows: int) -> None:
    require(on_device(group_list), ON_NPU)
    require(dtype(group_list) == "int64", GROUP_LIST)
    require(group_list.shape == (experts,) and 1 <= experts <= 1024, GROUP_LIST, stop=True)
    groups = lengths(group_list)
    require(each_at_least(groups, 0), common.NEGATIVE_LENGTH)
    if group_list_type == 0:
        require(non_decreasing(groups), common.NOT_CUMULATIVE)
        require(groups[-1] <= rows, GROUP_ROWS)
    else:
        require(sum(groups) <= rows, GROUP_ROWS)

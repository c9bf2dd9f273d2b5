import pytest

HELPER = """
import kernels
def launch(n):
    kernels.run(n)
"""
CONTRACT = """
from shapecheck import Rule, contract_for, require
@contract_for('kernels.run')
def run(n):
    require(n < 9, Rule('big', ''))
"""


@pytest.mark.parametrize(
    ("callers", "verdict"),
    [
        ({}, "undecided"),
        ({"pkg/user.py": "3"}, "proved"),
        ({"pkg/user.py": "3", "pkg/other.py": "n"}, "undecided"),
        ({"pkg/user.py": "3", "pkg/other.py": "12"}, "violated"),
        ({"pkg/test_helper.py": "3"}, "undecided"),
        ({"script.py": "3"}, "undecided"),
    ],
)
def test_a_helper_is_judged_by_its_own_package_s_calls(project, check, callers, verdict):
    for name, text in {"pkg/__init__.py": "", "pkg/helper.py": HELPER, "rules.py": CONTRACT}.items():
        project.write(name, text)
    for name, argument in callers.items():
        project.write(name, f"from pkg.helper import launch\ndef f(n):\n    launch({argument})")
    summary = check(".")["summary"]
    assert [name for name in ("proved", "violated", "undecided") if summary[name]] == [verdict]
    assert check(".")["summary"] == summary


TILES = """
import kernels
class Tiles:
    def __init__(self):
        self.width = None
    def get(self):
        if self.width is None:
            self.width = 4
        return self.width
    def use(self):
        kernels.run(self.get())
"""


@pytest.mark.parametrize(
    ("more", "proved"), [("", 1), ("    def widen(self, width):\n        self.width = width\n", 0)]
)
def test_an_attribute_made_on_demand_is_known_unless_another_method_uses_it(project, check, more, proved):
    project.write("rules.py", CONTRACT)
    project.write("tiles.py", TILES + more)
    summary = check(".")["summary"]
    assert (summary["proved"], summary["undecided"]) == (proved, 1 - proved)


BLOCKS = """
import torch_npu
class PagedMetadataBuilder:
    def build(self, common_prefix_len, common_attn_metadata):
        return common_attn_metadata
class PagedAttentionBackend:
    accept_output_buffer = True
    @staticmethod
    def get_kv_cache_shape(blocks, size, heads, width):
        return 2, blocks, size, heads, width
class PagedAttentionImpl:
    def forward(self, layer, q, k, v, cache, step, out):
        table = step.block_table_tensor[: step.num_reqs]
        {}
        torch_npu._npu_paged_attention(
            q, cache[0], cache[1], self.num_kv_heads, self.num_heads, 0.1, table, step.seq_lens_cpu, out
        )
"""


@pytest.mark.parametrize(
    ("change", "is_proved"),
    [("", True), ("cache = cache[:, :8]", False), ("table = table + 1", False), ("table[0, 0] = -1", False)],
)
def test_the_engine_s_block_ids_are_in_range_while_table_and_cache_are_its_own(project, check, change, is_proved):
    project.write("backend.py", BLOCKS.format(change))
    report = check(".", "--undecided")
    assert report["summary"]["call_sites"] == 1 and not report["findings"]
    assert ("block-id-out-of-range" not in [entry["rule"] for entry in report["undecided"]]) == is_proved

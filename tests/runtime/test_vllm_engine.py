"""Guards inside a real vLLM engine, on a tiny model with random weights. Optional: see docs/guards.md."""

import importlib.metadata
import json
import socket
import sys

import pytest

from shapecheck.cases.replay import replay


def has_vllm_for_cpus():
    names = importlib.metadata.packages_distributions().get("vllm", [])
    return any("cpu" in name + importlib.metadata.version(name) for name in names)


def has_loopback_alone():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


pytestmark = pytest.mark.skipif(
    not (has_loopback_alone() and has_vllm_for_cpus()),
    reason="needs a CPU build of vLLM, which listens on every address, in a network namespace with loopback alone",
)

MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 128,
    "max_position_embeddings": 64,
}
CONTRACTS = """
    from shapecheck import Rule, contract_for, require

    @contract_for("vllm._custom_ops.cpu_attention_with_kv_cache")
    def attend(query, query_start_loc, seq_lens, **others):
        require(query.shape[0] == query_start_loc[-1], Rule("rows", "one row per token"))
        require(max(seq_lens) != 23, Rule("unlucky", "a rule for the test to break"))

    @contract_for("torch.ops._C.cpu_attn_reshape_and_cache")
    def store(key, value, **others):
        require(key.shape == value.shape, Rule("pairs", "a value for each key"))
"""
ENGINE = """
    from vllm import LLM, SamplingParams

    if __name__ == "__main__":
        engine = LLM(
            "model", load_format="dummy", skip_tokenizer_init=True, enforce_eager=True, dtype="bfloat16",
            max_model_len=64, kv_cache_memory_bytes=2**24, gpu_memory_utilization=0.1,
        )
        for length in (5, 23):
            try:
                options = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
                [result] = engine.generate({"prompt_token_ids": [1] * length}, options, use_tqdm=False)
                print(f"prompt of {length}: {len(result.outputs[0].token_ids)} tokens")
            except Exception as error:
                print(f"prompt of {length}: {type(error).__name__}")
"""
OFFLINE = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}


@pytest.fixture
def serve(project):
    project.write("model/config.json", json.dumps(MODEL))
    project.write("rules.py", CONTRACTS)
    project.write("engine.py", ENGINE)
    project.configure('contracts = ["rules"]\ncases = "saved"')
    given = OFFLINE | {"HOME": str(project.path), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    return lambda *launch, **environment: project.python(*launch, "engine.py", **given, **environment)


def test_the_plugin_logs_and_saves_a_violation_in_a_worker(project, serve):
    result = serve(SHAPECHECK_GUARD="1")
    output = result.stdout + result.stderr
    assert "prompt of 5: 4 tokens" in output and "prompt of 23: EngineDeadError" in output, output
    assert "error[unlucky]" in output and "saved: shapecheck replay saved/" in output
    [case] = (project.path / "saved").iterdir()
    assert [finding.rule for finding in replay(case).findings] == ["unlucky"]


def test_run_reports_on_the_worker(serve):
    result = serve("-m", "shapecheck", "run", "--", sys.executable, SHAPECHECK="warn")
    assert result.returncode == 1 and "prompt of 23: 4 tokens" in result.stdout, result.stdout + result.stderr
    report = result.stderr.rpartition("\nshapecheck: ")[2]
    assert "8  vllm._custom_ops.cpu_attention_with_kv_cache" in report and "1  unlucky" in report
    assert "8  torch.ops._C.cpu_attn_reshape_and_cache" in report

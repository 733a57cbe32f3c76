"""A real `vllm.LLM` with and without the plugin. `make test-vllm` runs these."""

import copy
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

from hal.models._tiny_sizes import SIZES as TINY_SIZES

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM: run `make test-vllm`"),
]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ON_LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "PYTHONPATH": str(Path(__file__).parent),
}
EVERY_PART = "moe,attention,linear,norm,quant,latent,deltanet"  # "1" leaves some to vLLM where there is AVX-512
# vLLM starts a process to inspect each architecture that it has not met, so its notes are kept between runs.
MODEL_INFO = Path(sys.prefix, "modelinfos")
SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
MOE = {**SIZES, "moe_intermediate_size": 64}
SMALL = {
    "qwen3_moe": MOE,
    "qwen2_moe": {**MOE, "hidden_size": 128, "shared_expert_intermediate_size": 64},  # a gated shared expert
    "glm4_moe": {**MOE, "routed_scaling_factor": 2.5},  # grouped routing with a bias
    "llama4_text": {  # a custom routing function, weight on input, and chunked attention
        **SIZES,
        "num_experts_per_tok": 1,
        "intermediate_size_mlp": 64,
        "attention_chunk_size": 32,
    },
    "gpt_oss": {**SIZES, "sliding_window": 16, "swiglu_limit": 7.0},  # biases, interleaved gates, sinks and a window
    "gemma2": SIZES,  # a softcap
    "bloom": {"hidden_size": 128, "n_head": 4, "n_layer": 1},  # ALiBi, which hal lacks
}


def serve(folder, jobs, plugin, **environment):
    """The results by job, and the log."""
    path = folder / f"jobs-{plugin}.json"
    if not (folder / "cache").exists():
        (folder / "cache").mkdir()
        MODEL_INFO.mkdir(exist_ok=True)
        (folder / "cache" / "modelinfos").symlink_to(MODEL_INFO)
    path.write_text(json.dumps(jobs))
    settings = {"HAL_VLLM": plugin, "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CACHE_ROOT": str(folder / "cache")}
    command = [sys.executable, Path(__file__).with_name("vllm_engine.py"), path]
    env = os.environ | ON_LOOPBACK | settings | environment
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    path.with_suffix(".log").write_text(done.stdout)
    assert done.returncode == 0, done.stdout[-8000:]
    return json.loads(path.with_suffix(".out").read_text()), done.stdout


def differences(ours, theirs):
    """Of each token's log-probability, for as long as the two runs chose the same tokens."""
    found = []
    for pairs in zip(ours["sequences"], theirs["sequences"], strict=True):
        for (our_token, our_score), (their_token, their_score) in zip(*pairs, strict=True):
            if our_token != their_token:
                break
            found.append(abs(our_score - their_score))
    return torch.tensor(found)


def assert_matches_in_float32(ours, theirs):
    found = differences(ours, theirs)
    assert len(found) == sum(map(len, theirs["sequences"]))
    assert found.max() < 1e-3


def assert_ran(result, *ops):
    assert "error" not in result, result["error"]
    for calls in result["calls"]:
        assert set(calls) == {f"{op}/native" for op in ops}


@pytest.fixture(scope="module")
def small(tmp_path_factory, tiny_model):
    """The folder, the jobs, and stock vLLM's results."""
    folder, jobs = tmp_path_factory.mktemp("vllm"), {}
    for family, sizes in SMALL.items():
        tiny_model(family, **sizes).save_pretrained(folder / family)
        jobs[family] = {"model": str(folder / family), "dtype": "float32", "skip_tokenizer_init": True}
    stock, log = serve(folder, jobs, "0")
    assert "hal:" not in log
    return folder, jobs, stock


@pytest.fixture(scope="module")
def small_on_hal(small):
    folder, jobs, _ = small
    return serve(folder, jobs, EVERY_PART)


@pytest.mark.parametrize("family", [family for family in SMALL if family != "bloom"])
def test_small_model_matches_stock(small, small_on_hal, family):
    stock, (ours, log) = small[2], small_on_hal
    assert_ran(stock[family])
    assert_ran(ours[family], "attention", "linear", *["experts", "norm"] * (family != "gemma2"))
    assert_matches_in_float32(ours[family], stock[family])
    assert "backend cpu on cpu" in log
    assert "hal: serves MoE of 4 experts" in log
    assert "hal: serves attention of 4 heads" in log


def test_an_unsupported_layer_keeps_vllm_s_own_path(small, small_on_hal):
    ours, log = small_on_hal
    assert "keeps vLLM's own path: it takes alibi_slopes" in log
    assert_ran(ours["bloom"], "linear")
    assert_matches_in_float32(ours["bloom"], small[2]["bloom"])


def test_two_worker_processes_with_expert_parallelism(small):
    folder, jobs, stock = small
    job = jobs["glm4_moe"] | {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    ours, log = serve(folder, {"job": job}, EVERY_PART, VLLM_ENABLE_V1_MULTIPROCESSING="1", OMP_NUM_THREADS="1")
    assert len(ours["job"]["calls"]) == 2
    assert "hal: serves MoE of 2 experts" in log
    assert_ran(ours["job"], "experts", "attention", "linear", "norm")
    assert_matches_in_float32(ours["job"], stock["glm4_moe"])


def test_compiled_graphs_are_cached_apart_by_setting(small):
    folder, jobs, stock = small
    job = jobs["qwen3_moe"] | {"enforce_eager": False}
    for runs, (plugin, ops) in enumerate([(EVERY_PART, ["experts", "attention", "linear"]), ("moe", ["experts"])], 1):
        ours, _ = serve(folder, {"job": job}, plugin)
        assert len(list(folder.glob("cache/torch_compile_cache/torch_aot_compile/*"))) == runs
        assert_ran(ours["job"], *ops)
        assert_matches_in_float32(ours["job"], stock["qwen3_moe"])


V3_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # transformers implies these, and vLLM reads them
YARN = TINY_SIZES["deepseek_v3"]["rope_parameters"]
HYBRID = {**MOE, "shared_expert_intermediate_size": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 64}
# Each family's sizes, and the ops that must run.
MIXERS = {
    "deepseek_v2": ({"q_lora_rank": None, "topk_method": "group_limited_greedy"}, ["latent_attention", "norm"]),
    "deepseek_v3": (
        V3_ROUTER | {"rope_parameters": YARN, "max_position_embeddings": 256},
        ["latent_attention", "norm"],
    ),
    "qwen3_next": (HYBRID, ["deltanet", "attention"]),
}
RELOADED = ["deepseek_v3", "qwen3_next"]


@pytest.fixture(scope="module")
def mixers(tmp_path_factory, tiny_model):
    """Stock vLLM runs these two mixers only in some sizes and dtypes, so transformers is the reference."""
    folder, jobs, models = tmp_path_factory.mktemp("mixers"), {}, {}
    for family, (sizes, _) in MIXERS.items():
        models[family] = tiny_model(family, **sizes)
        models[family].save_pretrained(folder / family)
        jobs[family] = {"model": str(folder / family), "dtype": "float32", "skip_tokenizer_init": True}
        if family in RELOADED:
            tiny_model(family, **sizes, seed=1).save_pretrained(folder / f"{family}-before")
            jobs[family] |= {"model": str(folder / f"{family}-before"), "reload_from": str(folder / family)}
    # Without YaRN, vLLM rotates with a CPU kernel that is wrong for these strided queries.
    jobs["deepseek_v2"]["compilation_config"] = {"custom_ops": ["-rotary_embedding"]}
    return models, serve(folder, jobs, EVERY_PART)[0]


@pytest.mark.parametrize("family", MIXERS)
@torch.no_grad()
def test_latent_attention_the_delta_net_and_reloaded_weights_match_transformers(mixers, family):
    model, ours = mixers[0][family], mixers[1][family]
    assert_ran(ours, "experts", "linear", *MIXERS[family][1])
    for first, sequence in zip(ours["first_tokens"], ours["sequences"], strict=True):
        tokens, scores = map(torch.tensor, zip(*sequence, strict=True))
        logits = model(torch.tensor([[first, *tokens[:-1]]]), use_cache=False).logits[0]
        assert (logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0] - scores).abs().max() < 1e-3


QUANTISED = {
    "deepseek": "fp8",
    "deepseek-per-tensor": "fp8_row",
    "static-inputs": "fp8_row",
    "deepseek-v3": "fp8",
    "mimo": "mxfp4",
    "gpt-oss": "mxfp4",
    "compressed-fp8-tensor": "fp8_row",
    "compressed-fp8-row": "fp8_row",
    "compressed-fp8-block": "fp8",
    "compressed-mxfp8": "mxfp8",
    "compressed-mxfp4": "mxfp4",
    "compressed-nvfp4": "nvfp4",
}
IN_BFLOAT16 = ["deepseek", "gpt-oss"]


def with_short_rows(writer):
    """The compressed-tensors that vLLM pins cannot decode a short last block, and transformers cannot write one."""

    def write(weight):
        stored, decoded = writer(torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % 128)))
        return stored | {"weight": stored["weight"][: len(weight)]}, decoded[: len(weight)]

    return write


def with_scalar_scale(writer, **more):
    def write(weight):
        stored, decoded = writer(weight)
        scale = stored.get("weight_scale", stored.get("weight_scale_inv"))
        return {"weight": stored["weight"], "weight_scale": scale.reshape(()), **more}, decoded

    return write


def spelling_of(name):
    """vLLM's loaders need what published checkpoints spell out, and transformers can do without."""
    import quantised_checkpoints as writers

    spelling = copy.deepcopy(writers.SPELLINGS["deepseek-per-tensor" if name == "static-inputs" else name])
    writer = spelling.writers.get(writers.MATRICES)
    if name.startswith("compressed"):
        spelling.family, spelling.sizes = "qwen3_moe", writers.WHOLE
        spelling.config["ignore"].append("re:.*gate$")
    elif name == "gpt-oss":
        yarn = TINY_SIZES["gpt_oss"]["rope_parameters"] | {"beta_fast": 32.0, "beta_slow": 1.0}
        spelling.sizes |= {"rope_parameters": yarn, "swiglu_limit": 7.0}
    else:
        spelling.config["modules_to_not_convert"] = ["model.layers.0.mlp.gate"]
    if name == "static-inputs":
        spelling.config["activation_scheme"] = "static"
        spelling.writers[writers.MATRICES] = with_scalar_scale(writer, input_scale=torch.tensor(0.02))
    elif name.endswith("tensor"):
        spelling.writers[writers.MATRICES] = with_scalar_scale(writer)
    elif name == "deepseek-v3":
        spelling.writers[writers.MATRICES] = with_short_rows(writers.transformers_fp8((128, 128)))
        spelling.top_level = V3_ROUTER
    return spelling


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """The jobs, transformers' log-probabilities on the decoded weights, our results and the log."""
    import quantised_checkpoints as writers

    folder, jobs, expected = tmp_path_factory.mktemp("quantised"), {}, {}
    common = {"dtype": "float32", "skip_tokenizer_init": True, "prompts": [{"prompt_token_ids": writers.IDS.tolist()}]}
    for name in QUANTISED:
        expected[name] = writers.write(spelling_of(name), folder / name).log_softmax(-1)
        jobs[name] = common | {"model": str(folder / name)}
    for name in IN_BFLOAT16:
        jobs[f"{name}/bfloat16"] = jobs[name] | {"dtype": "bfloat16", "reload_from": jobs[name]["model"]}
    return jobs, expected, *serve(folder, jobs, EVERY_PART)


def errors_on_the_prompt(result, expected):
    """The first generated token's is included."""
    assert "error" not in result, result["error"]
    tokens, scores = map(torch.tensor, zip(*result["sequences"][0][: len(expected)], strict=True))
    return (expected.gather(1, tokens[:, None])[:, 0] - scores).abs()


@pytest.mark.parametrize("name", QUANTISED)
def test_quantised_checkpoint_matches_its_decoded_weights(quantised, name):
    _, expected, ours, log = quantised
    errors = errors_on_the_prompt(ours[name], expected[name])
    print(f"{name}: largest error {errors.max():.2g}")
    assert errors.max() < 1e-3
    assert {"experts/native", "linear/native"} <= set(ours[name]["calls"][0])
    assert f", {QUANTISED[name]}; experts: native" in log


@pytest.mark.parametrize("name", IN_BFLOAT16)
def test_quantised_checkpoint_in_bfloat16_after_a_reload(quantised, name):
    _, expected, ours, _ = quantised
    errors = errors_on_the_prompt(ours[f"{name}/bfloat16"], expected[name])
    print(f"{name}: median error {errors.median():.2g}, largest {errors.max():.2g}")
    # Logits up to 4 lie 0.016 apart, and rounding may send the odd token to another expert.
    assert errors.quantile(0.8) < 0.05


def test_quantised_experts_over_two_worker_processes(quantised, tmp_path):
    """GPT-OSS's five blocks of 32 leave the second rank with padding."""
    jobs, expected, *_ = quantised
    job = jobs["gpt-oss"] | {"tensor_parallel_size": 2}
    ours, _ = serve(tmp_path, {"job": job}, EVERY_PART, VLLM_ENABLE_V1_MULTIPROCESSING="1", OMP_NUM_THREADS="1")
    assert errors_on_the_prompt(ours["job"], expected["gpt-oss"]).max() < 1e-3


def test_granite_matches_stock(tmp_path):
    prompts = [
        "The capital of France is",
        "A mixture-of-experts layer holds many small feed-forward networks and sends each token to only a few of "
        "them. The router scores every expert, keeps the best, and mixes their outputs. The benefit is",
        "def fibonacci(n):\n",
    ]
    jobs = {"granite": {"model": GRANITE, "dtype": "bfloat16", "prompts": prompts, "few_keys": 0}}
    stock, ours = (serve(tmp_path, jobs, plugin)[0]["granite"] for plugin in "01")
    assert_ran(stock)
    assert_ran(ours, "experts", "attention", "norm", *([] if torch.cpu._is_avx512_bf16_supported() else ["linear"]))
    found = differences(ours, stock)
    print(f"{len(found)} tokens: mean difference {found.mean():.4f}, largest {found.max():.4f}")
    # bfloat16 logits near 20 lie 0.125 apart, and a near-tie may end a continuation early.
    assert len(found) >= sum(map(len, stock["sequences"])) - 8
    assert found.mean() < 0.0625
    assert found.max() < 0.5


def test_granite_is_as_close_to_float32_as_stock_with_the_default_settings(tmp_path):
    """Near-ties in routing make the error heavy-tailed, so a mean needs some thousand tokens."""
    texts = [text.split() for _, text in sorted(topics.items())]
    prompts = [" ".join(words[20:70]) for words in texts if len(words) > 70][:24]
    job = {"model": GRANITE, "dtype": "bfloat16", "prompts": prompts, "few_keys": None}
    job |= {"max_model_len": 256, "max_num_batched_tokens": 64, "max_num_seqs": 24}
    stock, exact = serve(tmp_path, {"stock": job, "exact": job | {"dtype": "float32"}}, "0")[0].values()
    ours = serve(tmp_path, {"ours": job}, "1")[0]["ours"]
    assert "experts/native" in ours["calls"][0]
    our_errors, stock_errors = differences(ours, exact), differences(stock, exact)
    print(f"{len(our_errors)} tokens: mean difference {our_errors.mean():.4f}, and stock's {stock_errors.mean():.4f}")
    assert len(our_errors) > 1000
    assert our_errors.mean() < 1.15 * stock_errors.mean()

"""The runner as users start it: in a process of its own, under torchrun, and on real Granite."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hal

pytest.importorskip("transformers")
import transformers

from hal.models import encode_prompt, find_folder, load, load_tokenizer
from hal.models.testing import SIZES, random_checkpoint, row_errors, stepped_logits

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"
GENERATE = EXAMPLES / "generate.py"


def run(*arguments, ranks=1):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--rdzv-backend", "c10d"]
    torchrun += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *map(str, [*(torchrun if ranks > 1 else ()), *arguments])]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


@pytest.fixture(scope="module")
def granite():
    try:
        return find_folder("ibm-granite/granite-3.1-1b-a400m-instruct")
    except hal.InvalidInput as error:
        pytest.skip(str(error))


def greedy(stock, prompt, count):
    for _ in range(count):
        prompt = [*prompt, int(stock(torch.tensor([prompt])).logits[0, -1].argmax())]
    return ",".join(map(str, prompt[-count:]))


def test_generate_refuses_one_request_and_finishes_the_others(tmp_path):
    stock = random_checkpoint("qwen3_moe", tmp_path)
    requests = ["--tokens", "5,8,13", "--tokens", "5,x", "--tokens", "21"]
    done = run(GENERATE, tmp_path, *requests, "--max-new-tokens", 4, "--backend", "cpu", "--emulate", "--graph")
    assert done.stdout.split("\n\n")[:3] == [
        f"> 5,8,13\n{greedy(stock, [5, 8, 13], 4)}",
        "> 5,x\nrefused: the prompt holds 'x'; expected token ids from 0 to 95",
        f"> 21\n{greedy(stock, [21], 4)}",
    ], done.stderr
    assert done.returncode == 2 and "Loading on cpu" in done.stderr and "tokens/s" in done.stderr


def test_hal_run_under_torchrun_prints_each_answer_once(tmp_path):
    stock = random_checkpoint("granitemoe", tmp_path)
    requests = ["--tokens", "5,8", "--tokens", "21", "--max-new-tokens", 4]
    done = run("-m", "hal", "run", tmp_path, *requests, "--backend", "cpu", "--exchange", "all-to-all", ranks=2)
    assert done.returncode == 0, done.stderr
    assert done.stdout == f"> 5,8\n{greedy(stock, [5, 8], 4)}\n\n> 21\n{greedy(stock, [21], 4)}\n\n"


def test_four_ranks_match_one_in_every_grid_and_exchange(tmp_path):
    # Neither the experts nor their sizes divide evenly, and the ranks outnumber one model's KV heads.
    uneven = {"num_experts": 7, "moe_intermediate_size": 47, "attention_bias": True}
    random_checkpoint("qwen3_5_moe", tmp_path / "a", stacked=True, shared_expert_intermediate_size=21, **uneven)
    random_checkpoint("qwen3_moe", tmp_path / "b", mlp_only_layers=[0], num_key_value_heads=1, **uneven)
    done = run(Path(__file__).with_name("sharded_models.py"), tmp_path / "a", tmp_path / "b", ranks=4)
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.slow
def test_latent_attention_on_two_ranks_matches_one_in_the_published_formats(tmp_path):
    files = pytest.importorskip("quantised_checkpoints")
    for name in ("deepseek-v3", "kimi-k2.5"):
        files.write(files.SPELLINGS[name], tmp_path / name)
    random_checkpoint("hy_v4", tmp_path / "hy4", attention_bias=True)
    done = run(Path(__file__).with_name("sharded_families.py"), *tmp_path.iterdir(), ranks=2)
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.extended
def test_every_family_matches_one_rank_wherever_hal_check_allows_the_grid(tmp_path):
    for family in SIZES:
        random_checkpoint(family, tmp_path / family)
    done = run(Path(__file__).with_name("sharded_families.py"), *tmp_path.iterdir(), ranks=2)
    assert done.returncode == 0, done.stderr[-6000:]


@torch.no_grad()
def test_real_granite_is_as_close_to_float32_as_stock_bfloat16_is(granite):
    text = "The rays of light which differ in colour differ also in their degrees of refrangibility, as Newton showed."
    ids = torch.tensor(encode_prompt(load_tokenizer(granite), text, chat=False))
    (ours,) = stepped_logits(load(granite, hal.get_backend("cpu")), [ids], [len(ids) - 8])
    stock = transformers.AutoModelForCausalLM.from_pretrained(granite, dtype=torch.bfloat16)
    theirs = stock(ids[None]).logits[0]

    # One layer at a time is widened, so that the float32 model never has to fit.
    def widen(layer, inputs):
        layer.float()

    def drop(layer, inputs, output):
        layer.to("meta")

    for module in (stock.model.embed_tokens, stock.model.norm, stock.lm_head):
        module.float()
    for layer in stock.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(drop)
    exact = stock(ids[None], use_cache=False).logits[0]
    errors = {"hal": row_errors(ours, exact).mean(), "stock": row_errors(theirs, exact).mean()}
    print(errors)
    assert errors["hal"] <= errors["stock"] < 0.1, errors


@pytest.mark.extended
@pytest.mark.parametrize(
    "mode", [(), ("--exchange", "all-to-all"), ("--tp", 2)], ids=["replicated", "all-to-all", "tp"]
)
def test_real_granite_on_two_ranks_holds_half_the_experts_on_each(granite, mode):
    prompts = ["--prompt", "What is the capital of France?", "--prompt", "Which planet is the largest?"]
    done = run(GENERATE, granite, *prompts, "--max-new-tokens", 14, "--backend", "cpu", *mode, ranks=2)
    assert done.returncode == 0 and "Paris" in done.stdout and "Jupiter" in done.stdout, done.stdout + done.stderr
    assert re.findall(r"holds ([\d.]+) MB", done.stderr) == ["1208.0"] * 2  # of 24 x 32 x 3 x 512 x 1024 x 2 bytes


@pytest.mark.extended
def test_the_demo_streams_an_answer_and_compares_speeds(granite):
    done = run(EXAMPLES / "demo.py", "--max-new-tokens", 24, "--stock-tokens", 2)
    assert "scatter" in done.stdout and re.search(r"decode\W+[\d.]+\W+[\d.]+\W+[\d.]+x", done.stdout), done.stderr

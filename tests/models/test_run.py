"""`hal run`, in this process."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

import hal

pytest.importorskip("transformers")
import tokenizers
import transformers

from hal.models.testing import SIZES, random_checkpoint

WORDS = ["<user>", "<answer>", "\x1b[31m", *(f"w{number}" for number in range(3, 96))]
TEMPLATE = "<user> {{ messages[0].content }} <answer>"


@pytest.fixture
def talker(hybrid, tmp_path):
    """A checkpoint with a tokenizer of one word for each id."""
    shutil.copytree(hybrid[0], tmp_path, dirs_exist_ok=True)
    # For a model_type that it knows, transformers would build that family's tokenizer in place of this one.
    config = json.loads((tmp_path / "config.json").read_text()) | {"model_type": "talker"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id_ for id_, word in enumerate(WORDS)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE).save_pretrained(tmp_path)
    return tmp_path


@torch.no_grad()
def greedy(stock, prompt, count):
    for _ in range(count):
        prompt = [*prompt, int(stock(torch.tensor([prompt])).logits[0, -1].argmax())]
    return prompt[-count:]


def test_the_version(run):
    assert run("--version") == (0, f"hal {hal.__version__}\n", "")


@pytest.mark.parametrize(("flag", "ids"), [("--chat", [0, 5, 8, 1]), ("--no-chat", [5, 8])])
def test_a_prompt_gets_transformers_greedy_answer(run, talker, hybrid, flag, ids):
    code, out, err = run("run", talker, "--prompt", "w5 w8", flag, "--max-new-tokens", 5, "--backend", "cpu")
    assert (code, out) == (0, f"> w5 w8\n{' '.join(WORDS[id_] for id_ in greedy(hybrid[1], ids, 5))}\n\n")
    assert "Loading on cpu" in err and "graphs" in err and "tokens/s" in err


def test_a_stop_token_ends_the_answer(run, talker, hybrid):
    answer = greedy(hybrid[1], [5, 8], 3)
    (talker / "generation_config.json").write_text(json.dumps({"eos_token_id": [answer[1]]}))
    code, out, err = run("run", talker, "--tokens", "[5, 8]", "--backend", "cpu", "--no-graph")
    assert (code, out) == (0, f"> [5, 8]\n{answer[0]},{answer[1]}\n\n") and "graphs" not in err


def test_the_seed_decides_a_sampled_answer(run, hybrid):
    def answer(*options):
        return run("run", hybrid[0], "--tokens", 5, "--max-new-tokens", 8, "--backend", "cpu", *options)[1]

    warm = ("--temperature", 1)
    assert answer(*warm, "--seed", 1) == answer(*warm, "--seed", 1) != answer(*warm, "--seed", 2)
    assert answer(*warm, "--top-p", 1e-6) == answer()


def test_text_cannot_steer_the_terminal(run, talker):
    out = run("run", talker, "--prompt", WORDS[2], "--max-new-tokens", 1, "--backend", "cpu")[1]
    assert "\x1b" not in out and "\\x1b[31m" in out


def test_a_calibration_text_reads_alike_however_it_was_saved(run, talker):
    def calibrated(content):
        (talker / "text.txt").write_bytes(content)
        options = ("--quant", "w8a8", "--calibration", talker / "text.txt", "--max-new-tokens", 8)
        return run("run", talker, "--prompt", "w5", "--backend", "cpu", *options)

    text = "w4 w9\r\nw20 w7 é\r\n"
    results = {calibrated(text.encode(encoding))[:2] for encoding in ("utf-8", "utf-8-sig", "utf-16")}
    assert len(results) == 1 and results.pop()[0] == 0
    assert "UTF-8 or UTF-16" in calibrated(text.encode("latin-1"))[2]
    assert "is empty" in calibrated(b"\r\n")[2]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ((), 2, "there is no request"),
        (("--prompt", "hello"), 2, "holds no tokenizer"),
        (("--tokens", 5, "--temperature", -1), 2, "temperature is -1"),
        (("--tokens", 5, "--tp", 2), 2, "torchrun"),
        (("--tokens", 5, "--backend", "nobody"), 2, "nobody"),
        (("--tokens", 5, "--max-position", 8), 2, "too long"),
        (("--tokens", 5, "--quant", "fp8+zero"), 2, "fp8 takes no zero_point"),
    ],
)
def test_a_call_that_cannot_be_answered_names_the_cause(run, hybrid, arguments, code, message):
    status, out, err = run("run", hybrid[0], *arguments)
    assert status == code and message in out + err


def test_what_hal_check_refuses_is_refused_before_any_other_file_is_read(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v3", "moe_layer_freq": 2}))
    code, _, err = run("run", tmp_path, "--prompt", "hello")
    assert code == 1 and "moe_layer_freq" in err


@pytest.mark.parametrize("family", [pytest.param(f, marks=() if f == "hy_v3" else pytest.mark.extended) for f in SIZES])
def test_what_hal_check_accepts_runs(run, tmp_path, family):
    stock = random_checkpoint(family, tmp_path)
    assert run("check", tmp_path, "--backend", "cpu")[0] == 0
    code, out, _ = run("run", tmp_path, "--tokens", "5,8,13", "--max-new-tokens", 1, "--backend", "cpu")
    assert (code, out) == (0, f"> 5,8,13\n{greedy(stock, [5, 8, 13], 1)[0]}\n\n")


@pytest.mark.slow
def test_without_transformers_token_ids_run_and_text_names_the_extra(talker, hybrid):
    program = """
import contextlib, sys
sys.modules["transformers"] = None
import hal.cli
for request in ("--tokens", "--prompt"):
    sys.argv = ["hal", "run", ".", request, "5", "--max-new-tokens", "1", "--backend", "cpu"]
    with contextlib.suppress(SystemExit):
        hal.cli.main()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=talker, capture_output=True, text=True)
    assert done.stdout == f"> 5\n{greedy(hybrid[1], [5], 1)[0]}\n\n" and "hal-ops[transformers]" in done.stderr

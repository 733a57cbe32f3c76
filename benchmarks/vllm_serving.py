"""Tokens per second of `vllm.LLM`, stock and with the plugin. Run it with the Python that `make test-vllm` set up.

    .venv-vllm/bin/python benchmarks/vllm_serving.py [--model NAME]... [--compiled]

Each engine has its own process, and they take turns, the idle ones paused so that their threads do not spin.
Eager engines also give the time in each kind of layer, from further rounds, so that the hooks slow no other figure.
"""

from __future__ import annotations

import collections
import json
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated, Any

import typer

ON_LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "WARNING",
}
# Sequences, prompt tokens and decode steps. With no decode steps, the prefill is what is timed.
WORKLOADS = {"prefill, 128 tokens": (1, 128, 0), "decode, 1 sequence": (1, 8, 12), "decode, 8 sequences": (8, 2, 4)}
# For the slice "attention". Its prompts stay in the prefix cache, so only the first round computes them.
LONG_WORKLOADS = {f"decode, {n} x {keys} keys": (n, keys + 1, 12) for n, keys in ((8, 256), (1, 2048))}
TARGET = 1.3  # HAL_VLLM=1 over stock in every workload
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PARTS = {
    "MoERunner": "moe",
    "Attention": "attention",
    "LinearBase": "linear",
    "LogitsProcessor": "linear",
    "RMSNorm": "norm",
    "MLAAttention": "latent",
    "QwenGatedDeltaNetAttention": "deltanet",
}
_FP8_ROWS = {"type": "float", "num_bits": 8, "strategy": "channel"}
_FP8_TOKENS = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
_SLICE = {"hidden_size": 2048, "intermediate_size": 512, "vocab_size": 2048, "num_attention_heads": 16}
# A few layers with random weights, for long sequences and the parts that Granite lacks. Mixers have real sizes.
SLICES = {
    "attention": {  # Granite
        **_SLICE,
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 4,
        "hidden_size": 1024,
        "intermediate_size": 2048,
        "num_key_value_heads": 8,
        "max_position_embeddings": 4096,
    },
    "latent": {  # DeepSeek-V2-Lite
        **_SLICE,
        "model_type": "deepseek_v2",
        "architectures": ["DeepseekV2ForCausalLM"],
        "num_hidden_layers": 2,
        "first_k_dense_replace": 2,
        "q_lora_rank": None,
    },
    "deltanet": {  # Qwen3-Next
        **_SLICE,
        "model_type": "qwen3_next",
        "architectures": ["Qwen3NextForCausalLM"],
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 16,
    },
    "fp8": {  # dense, since stock vLLM has fp8 experts only for AMX
        **_SLICE,
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 1,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {"all": {"targets": ["Linear"], "weights": _FP8_ROWS, "input_activations": _FP8_TOKENS}},
            "ignore": ["lm_head"],
        },
    },
}


class EngineFailed(Exception):
    pass


class Engine:
    """Lives in a process of its own."""

    llm: Any = None

    def load(self, model: str, compiled: bool) -> None:
        from vllm import LLM

        if self.llm is not None:
            self.llm.llm_engine.engine_core.shutdown()
            self.llm = None
        options = {"max_num_batched_tokens": 128, "max_num_seqs": 8}
        options |= {"kv_cache_memory_bytes": 1 << 27, "gpu_memory_utilization": 0.2, "skip_tokenizer_init": True}
        self.is_long = model == "attention"
        options |= {"enable_prefix_caching": self.is_long, "max_model_len": 2176 if self.is_long else 256}
        with tempfile.TemporaryDirectory() as folder:
            if model in SLICES:
                Path(folder, "config.json").write_text(json.dumps(SLICES[model]))
                model, options = folder, options | {"load_format": "dummy"}
            self.llm = LLM(model, dtype="bfloat16", enforce_eager=not compiled, **options)
        self.spent: collections.Counter[str] = collections.Counter()

    def time_parts(self) -> None:
        """From now on, count each layer's own time, without that of the layers inside it."""
        running: list[str] = []
        last = 0.0

        def switch(entered: str | None) -> None:
            nonlocal last
            now = time.perf_counter()
            if running:
                self.spent[running[-1]] += now - last
            last = now
            running.append(entered) if entered else running.pop()

        for module in self.llm.apply_model(lambda model: list(model.modules()))[0]:
            if getattr(module, "prefix", "").endswith("kv_b_proj"):  # a part of latent attention
                continue
            if part := next((PARTS[cls.__name__] for cls in type(module).__mro__ if cls.__name__ in PARTS), None):
                module.register_forward_pre_hook(lambda *_, part=part: switch(part))
                module.register_forward_hook(lambda *_: switch(None))

    def run(self, workload: tuple[int, int, int], seed: int) -> dict[str, float]:
        """The median step's seconds: "step" for the whole, and any parts'."""
        from vllm import SamplingParams

        (sequences, prompt_tokens, steps), draw, core = (
            workload,
            random.Random(0 if self.is_long else seed),
            self.llm.llm_engine,
        )
        sampling = SamplingParams(temperature=0, max_tokens=steps + 1, ignore_eos=True)
        vocabulary = min(20000, core.model_config.get_vocab_size())
        for index in range(sequences):
            prompt = {"prompt_token_ids": [draw.randrange(100, vocabulary) for _ in range(prompt_tokens)]}
            core.add_request(f"{seed}-{index}", prompt, sampling)
        found = []
        while core.has_unfinished_requests():
            self.spent.clear()
            start = time.perf_counter()
            core.step()
            found.append({"step": time.perf_counter() - start, **self.spent})
        return medians(found[1:] if steps else found[:1])


def medians(samples: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(sample.get(name, 0) for sample in samples) for name in samples[0]}


def serve(setting: str, pipe: Connection) -> None:
    os.environ.update(ON_LOOPBACK, HAL_VLLM=setting)
    engine = Engine()
    while True:
        method, *arguments = pipe.recv()
        try:
            pipe.send(getattr(engine, method)(*arguments))
        except Exception as error:  # stock vLLM lacks some kernels on some processors
            pipe.send(EngineFailed(f"HAL_VLLM={setting}: {error!r}"))


def main(
    model: Annotated[list[str] | None, typer.Option(help=f"A checkpoint, or one of {', '.join(SLICES)}.")] = None,
    setting: Annotated[str, typer.Option(help="The value of HAL_VLLM to compare with stock.")] = "1",
    compiled: bool = False,
    rounds: int = 3,
) -> None:
    import report  # not at the top: an engine's process must set its environment before it imports torch

    context, engines = multiprocessing.get_context("spawn"), []

    def ask_each(*request: Any) -> list[Any]:
        answers = []
        for process, pipe in engines:
            os.kill(process.pid, signal.SIGCONT)
            pipe.send(request)
            answers.append(pipe.recv())
            os.kill(process.pid, signal.SIGSTOP)
        for answer in answers:
            if isinstance(answer, EngineFailed):
                raise answer
        return answers

    def measure(workload: tuple[int, int, int], count: int) -> list[dict[str, float]]:
        samples = [ask_each("run", workload, seed) for seed in range(count)]
        return [medians(list(each)) for each in zip(*samples, strict=True)]

    def compare(name: str) -> None:
        workloads = LONG_WORKLOADS if name == "attention" else WORKLOADS
        ask_each("load", name, compiled)
        ask_each("run", (8, 2, 1), -1)  # warms up, and pages the weights in
        print(f"{name}: tokens/s, stock and with HAL_VLLM={setting}", flush=True)
        for label, workload in workloads.items():
            tokens = workload[0] if workload[2] else workload[1]
            stock, hal = (tokens / seconds["step"] for seconds in measure(workload, rounds))
            verdict = "" if name in SLICES else f"{report.Target(label, hal / stock, TARGET).verdict}: {TARGET}x"
            print(f"  {label:22} {stock:8.1f} {hal:8.1f}  {hal / stock:.2f}x  {verdict}", flush=True)
        if compiled:
            return
        ask_each("time_parts")
        print(f"{name}: milliseconds a step in each kind of layer", flush=True)
        for label, workload in workloads.items():
            theirs, ours = measure(workload, rounds)
            cells = [
                f"{part} {1e3 * theirs[part]:.2f} to {1e3 * ours[part]:.2f} ({theirs[part] / ours[part]:.2f}x)"
                for part in sorted(theirs.keys() - {"step"})
            ]
            print(f"  {label:22} {', '.join(cells)}", flush=True)

    try:
        for value in ("0", setting):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(value, theirs))
            process.start()
            theirs.close()
            engines.append((process, ours))
        for name in model or [GRANITE]:
            try:
                compare(name)
            except EngineFailed as error:
                print(f"{name} does not run with {error}", flush=True)
        print(report.heading())
    finally:
        for process, _ in engines:
            process.kill()


if __name__ == "__main__":
    typer.run(main)

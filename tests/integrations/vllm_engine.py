"""Runs `vllm.LLM` on the models of a JSON job file, and writes what it saw beside it. test_vllm_engine.py starts it."""

import collections
import gc
import json
import sys
import traceback
from pathlib import Path

PROMPTS = [[(7 * i * i + 3 * row) % 59 + 1 for i in range(length)] for row, length in enumerate((3, 45, 18))]
calls = collections.Counter()


class Counting:
    """Mixed into vLLM's worker."""

    def start_counting(self, few_keys):
        import hal

        calls.clear()
        if (attention := sys.modules.get("hal.integrations.vllm._attention")) and few_keys is not None:
            attention._FEW_KEYS = attention._FEW_SCORES = few_keys
        for op in (hal.Experts, hal.Attention, hal.Linear, hal.Norm, hal.LatentAttention, hal.DeltaNet):
            original = getattr(op.__call__, "original", op.__call__)

            def counted(self, *args, original=original, **kwargs):
                calls[f"{self.spec.op}/{self.support.kernel}"] += 1
                return original(self, *args, **kwargs)

            counted.original, op.__call__ = original, counted

    def counts(self):
        return dict(calls)


def run(prompts=None, reload_from=None, few_keys=150, **options):
    """With the default `few_keys`, vLLM's attention kernel and hal's each take some steps. None keeps the plugin's."""
    from vllm import LLM, SamplingParams

    # Prompts longer than a step and a block, so that chunked prefill, mixed batches and paging all occur.
    defaults = {"max_model_len": 128, "max_num_batched_tokens": 32, "max_num_seqs": 4, "block_size": 32}
    defaults |= {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.2}
    llm = LLM(worker_extension_cls="vllm_engine.Counting", **defaults | options)
    if reload_from:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": reload_from})
    llm.collective_rpc("start_counting", args=(few_keys,))
    sampling = SamplingParams(temperature=0, max_tokens=8, logprobs=0, prompt_logprobs=0, ignore_eos=True)
    outputs = llm.generate(prompts or [{"prompt_token_ids": ids} for ids in PROMPTS], sampling, use_tqdm=False)
    sequences = []
    for output in outputs:
        tokens = [*output.prompt_token_ids[1:], *output.outputs[0].token_ids]
        scores = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
        sequences.append([(token, score[token].logprob) for token, score in zip(tokens, scores, strict=True)])
    result = {"sequences": sequences, "calls": llm.collective_rpc("counts")}
    result["first_tokens"] = [output.prompt_token_ids[0] for output in outputs]
    llm.llm_engine.engine_core.shutdown()
    return result


if __name__ == "__main__":
    path, results = Path(sys.argv[1]), {}
    for name, options in json.loads(path.read_text()).items():
        try:
            results[name] = run(**options)
        except Exception:  # a start is slow, so one model's failure does not cost the others their run
            results[name] = {"error": traceback.format_exc()}
        gc.collect()
    path.with_suffix(".out").write_text(json.dumps(results))

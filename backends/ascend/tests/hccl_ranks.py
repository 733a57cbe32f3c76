"""One of two ranks. It prints, as JSON, how each case came out."""

import json
import os
import sys
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

import hal
from hal.testing import compare_samples, sample_weights
from hal_backends.ascend import _stand_in

RANK = int(sys.argv[1])
DISPATCH, COMBINE = "npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2"
COMMUNICATORS = []


def communicator_number(op):
    """0 for the process group that was given, and then in order of first use."""
    communicator = _stand_in.installed().communicators[op._kernel._exchange._communicator].backend
    if not any(communicator is known for known in COMMUNICATORS):
        COMMUNICATORS.append(communicator)
    return [communicator is known for known in COMMUNICATORS].index(True)


def run(options=None, *, held=None, max_tokens=6, hidden=64, **fields):
    backend = hal.get_backend("ascend", emulate=options or True)
    experts = hal.ExpertsSpec(6, 3, hidden, 64, "bfloat16", **fields)
    spec = hal.MoESpec(hal.RouterSpec(6, 3), experts, max_tokens=max_tokens, capture=True)
    weights = sample_weights(spec)
    whole = hal.get_backend("reference").build(spec, **weights)
    held = torch.arange(3) + 3 * RANK if held is None else torch.tensor(held)
    weights |= {name: value[held] for name, value in weights.items() if name.startswith("w")}
    expert_map = torch.full((6,), -1).index_put((held,), torch.arange(3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        op = backend.build(spec, **weights, expert_map=expert_map, ep_group=dist.group.WORLD)
    calls = _stand_in.installed().calls
    at_build, found, expected = calls.copy(), {}, {}

    def step(x, weights, ids):
        return op(x, routing=(weights, ids), exchange="all_to_all")

    torch.manual_seed(RANK)
    x, gates = torch.randn(6, hidden).bfloat16(), torch.rand(6, 3)
    ids = torch.tensor([[0, 4, 2], [5, 5, 5], [-1, 3, 3], [9, -1, 6], [1, 0, 2], [3, 4, 5]]).roll(RANK, 0)
    gates[(ids < 0) | (ids > 5)] = torch.nan
    runner = hal.GraphRunner(backend, step, [4])
    runner.prepare(x[:4], gates[:4], ids[:4])
    for call, counts in [(step, (6, 3)), (step, (0, 2)), (runner, (4, 1)), (runner, (2, 6))]:
        inputs = [tensor[: counts[RANK]] for tensor in (x, gates, ids)]
        found[str(counts)], expected[str(counts)] = call(*inputs).clone(), whole(inputs[0], routing=inputs[1:])
    return {
        "wrong": compare_samples(spec, found, expected),
        "dispatches": calls[DISPATCH] - at_build[DISPATCH],
        "sorts": calls["npu_moe_init_routing_v2"] - at_build["npu_moe_init_routing_v2"],
        "communicator": getattr(op._kernel._exchange, "_communicator", None) and communicator_number(op),
        "warnings": [str(each.message) for each in caught if "HCCL dispatch failed its check" in str(each.message)],
    }


dist.init_process_group("gloo", f"file://{sys.argv[2]}", timedelta(seconds=120), 2, RANK)
COMMUNICATORS.append(dist.group.WORLD._get_backend(torch.device("cpu")))
report = {
    "float": run(),
    "w8a8": run(quant=hal.QuantSpec(scheme="w8a8", smooth=True)),
    "unsmoothed w8a8": run(quant="w8a8"),
    "experts out of order": run(held=[3 * RANK + place for place in (2, 0, 1)]),
    "another bound": run(max_tokens=7),
    "a3": run({"chip": "a3"}, hidden=1024),
    "wide limits": run({"hccl_limits": "wide"}),
    "portable experts": run(quant="w8a16"),
    "too many tokens": run(max_tokens=257),
    "strided experts": run(held=range(RANK, 6, 2)),
    "changed signature": run({"faults": {DISPATCH: "signature"}}),
    "zeros": run({"faults": {COMBINE: "zeros"}}),
    "weighted input": run(weight_input=True),
}
os.environ["HCCL_BUFFSIZE"] = "4" if RANK else "200"
report["small buffer on one rank"] = run()
os.environ["HAL_ASCEND_HCCL"] = "0"
report["turned off"] = run()
print(json.dumps(report), flush=True)
dist.destroy_process_group()

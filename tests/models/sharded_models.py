"""One rank of test_commands.py: every grid and exchange against this process's own unsharded model."""

import itertools
import sys

import torch
import torch.distributed as dist

import hal
from hal.models import Ranks, generate, load
from hal.models.testing import assert_close, stepped_logits

IDS = torch.arange(20) * 37 % 96
# Under all-to-all on four ranks, one has no request, and one needs several steps for its prompt.
PROMPTS = [IDS.tolist(), [5], [7, 9]]


def answers(model, graph, temperature=0.0):
    tokens = generate(model, PROMPTS, 3, graph=graph, temperature=temperature)
    return sorted(tokens, key=lambda token: token.request)


backend = hal.get_backend("cpu")
grids = [
    Ranks.join(backend, tp, exchange, 120) for tp, exchange in itertools.product((1, 2), ("replicated", "all_to_all"))
]
for folder in sys.argv[1:]:
    whole = load(folder, backend)
    (expected,) = stepped_logits(whole, [IDS], [18])
    for ranks in grids:
        model = load(folder, backend, ranks=ranks, capture=True, max_tokens=18)
        held = torch.tensor(model.expert_bytes)
        assert held < 1.5 * whole.expert_bytes / dist.get_world_size()
        dist.all_reduce(held)
        assert held == whole.expert_bytes
        assert_close(stepped_logits(model, [IDS], [18])[0], expected, torch.float32)
        assert answers(model, graph=False) == answers(model, graph=True) == answers(whole, graph=False)
    assert answers(model, graph=False, temperature=1.0) == answers(whole, graph=False, temperature=1.0)
    int8 = load(folder, backend, ranks=grids[-1], quant="w8a8", calibration=range(96))
    assert_close(stepped_logits(int8, [IDS], [18])[0], expected, torch.float32, "w8a8")
dist.destroy_process_group()

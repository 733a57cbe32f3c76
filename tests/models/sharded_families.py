"""One of two ranks of test_commands.py: each checkpoint with its heads divided, and with its experts divided."""

import sys

import pytest
import torch
import torch.distributed as dist

import hal
from hal.models import Ranks, check, load
from hal.models.testing import row_errors, stepped_logits

IDS = torch.arange(20) * 37 % 96

backend = hal.get_backend("cpu")
grids = [Ranks.join(backend, tp, timeout=120) for tp in (1, 2)]
for folder in sys.argv[1:]:
    whole = load(folder, backend)
    (expected,) = stepped_logits(whole, [IDS], [18])
    for ranks in grids if whole.expert_bytes else grids[1:]:
        if check(folder, backend, tp_size=ranks.shard.tp_size, ep_size=ranks.shard.ep_size):
            (found,) = stepped_logits(load(folder, backend, ranks=ranks), [IDS], [18])
            assert row_errors(found, expected).max() < 1e-4, (folder, ranks.shard)
        else:
            with pytest.raises(hal.Unsupported, match="across heads"):
                load(folder, backend, ranks=ranks)
dist.destroy_process_group()

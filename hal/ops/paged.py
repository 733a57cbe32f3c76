"""What the ops on a paged cache check of their batch."""

from typing import Any

import torch

from hal.core.batch import Batch, FirstKey, check_batch
from hal.core.errors import InvalidInput
from hal.core.limits import Claims


def check_paged_batch(batch: Batch, cache: Any, device: torch.device, claims: Claims, *reach: FirstKey) -> None:
    """`cache` is any pool with a `block_size` and `num_blocks`, and `claims` are the kernel's.

    An op that takes freed blocks gives `reach`, which says before which key they may be.
    """
    check_batch(batch, device)
    if batch.block_size != cache.block_size:
        found = f"block_size {batch.block_size}" if batch.block_size else "no block_tables"
        raise InvalidInput(f"batch has {found}; expected the cache's block_size, {cache.block_size}")
    batch._check_below("block", cache.num_blocks, *reach)
    if claims.host_lengths and batch.host is None:
        raise InvalidInput(f"kernel {claims.name} reads lengths on the host; give Batch.from_tensors `host`")

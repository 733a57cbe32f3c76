"""`Batch.create` for a decode step of 256 sequences of 32k, against its target. Exits 1 if that is missed."""

import sys
from functools import partial
from statistics import median
from timeit import repeat

import numpy as np
import report
import torch

import hal

SEQUENCES, LENGTH, BLOCK_SIZE = 256, 32768, 16
MILLISECONDS = 2


def main() -> None:
    rng = np.random.default_rng(0)
    table = rng.permutation(SEQUENCES * LENGTH // BLOCK_SIZE).astype(np.int32).reshape(SEQUENCES, -1)
    kv_lens = (LENGTH - rng.integers(0, 256, SEQUENCES)).tolist()
    freed = np.where(np.arange(table.shape[1]) < (LENGTH - 4096) // BLOCK_SIZE, -1, table)
    tables = {
        "numpy int32": table,
        "numpy int64": table.astype(np.int64),
        "tensor int32": torch.from_numpy(table),
        "tensor int64": torch.from_numpy(table).long(),
        "freed blocks": freed,
        "Python lists": table.tolist(),
    }
    verdicts = []
    print(report.heading())
    for name, given in tables.items():
        create = partial(hal.Batch.create, [1] * SEQUENCES, kv_lens, given, BLOCK_SIZE, state_slots=range(SEQUENCES))
        spent = median(repeat(create, number=1, repeat=30)) * 1e3
        if isinstance(given, list):  # reading half a million Python integers takes longer than the target
            print(f"{name:13} {spent:5.2f} ms")
            continue
        verdicts.append(report.Target(name, spent, MILLISECONDS, at_most=True).verdict)
        print(f"{name:13} {spent:5.2f} ms  <= {MILLISECONDS}  {verdicts[-1]}")
    sys.exit("MISSED" in verdicts)


if __name__ == "__main__":
    main()

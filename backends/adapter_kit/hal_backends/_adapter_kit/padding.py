"""Giving back the padding rows that an SDK was spared."""

import torch
from torch import Tensor


def with_padding_rows(rows: Tensor, tokens: int) -> Tensor:
    return rows if len(rows) == tokens else torch.cat([rows, rows.new_zeros(tokens - len(rows), *rows.shape[1:])])

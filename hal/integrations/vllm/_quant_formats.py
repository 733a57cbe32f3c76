"""How checkpoints store a quantised matrix, by the names under which vLLM loads it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Stored:
    quant: str
    """The format that `build` gets."""
    block: tuple[int, int | None] | None
    """The rows and columns that share a scale. None is all of them."""
    values: str = "weight"
    values_per_byte: int = 1
    scale: str = "weight_scale"
    scale_dtype: torch.dtype = torch.float32
    global_scale: str | None = None
    """One for each matrix, by which the weights are divided."""
    input_scale: str | None = None
    """It must load, and is not used: inputs keep the model's dtype."""
    pads_shards: bool = False
    """Each rank loads whole blocks of the intermediate size, so the last may get fewer than the others."""

    @property
    def values_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.values_per_byte == 1 else torch.uint8

    @property
    def block_rows(self) -> int:
        return self.block[0] if self.block else 1

    @property
    def block_columns(self) -> int:
        return (self.block and self.block[1]) or 1

    def scale_shape(self, rows: int, columns: int) -> tuple[int, int]:
        assert self.block is not None
        return -(-rows // self.block[0]), -(-columns // (self.block[1] or columns))

    def tensors(self, name: str, loaded: Callable[[str], Tensor], rows: Sequence[int]) -> dict[str, Tensor]:
        """What `build` takes for the matrix `name`, which joins stored matrices of so many `rows`."""
        values, scale = loaded(self.values), loaded(self.scale)

        def by_row(each_matrix: Tensor) -> Tensor:
            counts = torch.tensor(rows, device=values.device)
            return each_matrix.reshape(*values.shape[:-2], len(rows)).repeat_interleave(counts, -1)

        if self.block is None:
            scale = by_row(scale)
        elif self.block[1] is None:
            scale = scale.squeeze(-1)
        tensors = {name: values, f"{name}_scale": scale}
        if self.global_scale:
            tensors[f"{name}_global_scale"] = by_row(1 / loaded(self.global_scale))
        return tensors


FP8_TENSOR = Stored("fp8_row", None)
FP8_ROW = Stored("fp8_row", (1, None))
FP8_BLOCK = Stored("fp8", (128, 128))
MXFP8 = Stored("mxfp8", (1, 32), scale_dtype=torch.uint8)
MXFP4 = Stored("mxfp4", (1, 32), values_per_byte=2, scale_dtype=torch.uint8)
NVFP4 = Stored(
    "nvfp4",
    (1, 16),
    values="weight_packed",
    values_per_byte=2,
    scale_dtype=torch.float8_e4m3fn,
    global_scale="weight_global_scale",
)

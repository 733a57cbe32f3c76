"""Hugging Face safetensors as memory-mapped views, so that a rank reads only the slices that it copies."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hal import InvalidInput
from hal.formats.format import FLOAT
from hal.formats.int8 import W8A16
from hal.formats.matrix import Matrix
from hal.models._runner.weight_files import WeightFiles

# Stored beside the weights, and no part of them. The cache's scales matter only to a quantised cache.
_NO_WEIGHT = re.compile(r"\.(inv_freq|weight_shape|[qkv]_scale|kv_scale|[kv]_cache\.scale)$")


class Checkpoint:
    """Tensors go by their names in the text model, as "layers.0.mlp.gate.weight"."""

    def __init__(self, files: WeightFiles) -> None:
        self.folder = files.folder
        self._open: dict[Path, Any] = {}
        self._stored = self._locate(files)
        self._unread = {name for name in self._stored if not _NO_WEIGHT.search(name)}
        self.release()

    def holds(self, module: str) -> bool:
        return any(module + suffix in self._stored for suffix in ("", ".weight", ".weight_packed"))

    def choose(self, prefix: str, modules: Sequence[str]) -> str:
        """The full name of the first of `modules` that is stored. With none, the first is named in the later error."""
        names = [f"{prefix}.{module}" for module in modules]
        return next(filter(self.holds, names), names[0])

    def peek(self, name: str) -> Tensor:
        if name not in self._stored:
            raise InvalidInput(f"the checkpoint in {self.folder} has no tensor {name}")
        path, stored_name = self._stored[name]
        return self._file(path).get_tensor(stored_name)

    def floats(self, name: str, *shape: int) -> Tensor:
        tensor = self._read(name, shape)
        if not _is_float(tensor):
            raise InvalidInput(f"{name} is {tensor.dtype}; expected floats of 16 bits or more")
        return tensor

    def matrix(self, module: str, *shape: int) -> Matrix:
        """A module's weight, in float or in either int8 layout of compressed-tensors."""
        name = self.weight_name(module)
        if f"{name}_packed" in self._stored:
            words = self._read(f"{name}_packed", (*shape[:-1], -(-shape[-1] // 4)))
            values = (words.view(torch.uint8)[..., : shape[-1]] ^ 128).view(torch.int8)  # stored plus 128
        else:
            values = self._read(name, shape)
            if _is_float(values):
                return Matrix(FLOAT, {"values": values})
            if values.dtype is not torch.int8:
                raise InvalidInput(f"{name} is {values.dtype}; expected int8, or floats of 16 bits or more")
        if f"{name}_zero_point" in self._stored and self._read(f"{name}_zero_point").any():
            raise InvalidInput(f"{name}_zero_point is not zero; expected symmetric int8, as the config says")
        scale = self._read(f"{name}_scale")
        if scale.numel() == 1:
            scale = scale.reshape(1).expand(shape[:-1])
        else:
            scale = self.floats(f"{name}_scale", *shape[:-1], 1)[..., 0]
        return Matrix(W8A16, {"values": values, "scale": scale})

    def weight_name(self, module: str) -> str:
        """Stacked experts are parameters, and not modules with a weight."""
        return module if module in self._stored else f"{module}.weight"

    def skip(self, module: str) -> None:
        """Note that another rank reads this module."""
        suffixes = ("", "_packed", "_scale", "_zero_point")
        self._unread.difference_update(f"{module}.weight{suffix}" for suffix in suffixes)

    def unread(self, *prefixes: str) -> list[str]:
        """The tensors that start with one of `prefixes`, that hold anything, and that nothing has read."""
        return sorted(name for name in self._unread if name.startswith(prefixes) and self.peek(name).numel())

    def release(self) -> None:
        """Unmap the files, so that pages which have been copied stop counting as this process's memory."""
        self._open.clear()

    def _read(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
        tensor = self.peek(name)
        if shape is not None and tensor.shape != tuple(shape):
            stored_name = self._stored[name][1]
            raise InvalidInput(f"{stored_name} has shape {list(tensor.shape)}; the config implies {list(shape)}")
        self._unread.discard(name)
        return tensor

    def _locate(self, files: WeightFiles) -> dict[str, tuple[Path, str]]:
        copies: dict[str, list[tuple[Path, str]]] = {}
        for path in files.paths:
            for stored_name in self._file(path).keys():  # noqa: SIM118
                copies.setdefault(_text_name(stored_name), []).append((path, stored_name))
        located = {}
        for name, places in copies.items():
            assigned = [(path, stored_name) for path, stored_name in places if files.assigned.get(stored_name) == path]
            if len(assigned or places) > 1:
                found = " and as ".join(f"{stored_name} in {path.name}" for path, stored_name in places[:2])
                raise InvalidInput(f"{self.folder} holds a tensor twice, and no index chooses: as {found}")
            located[name] = (assigned or places)[0]
        return located

    def _file(self, path: Path) -> Any:
        try:
            from safetensors import SafetensorError, safe_open
        except ImportError:
            raise InvalidInput("reading weights needs safetensors; run: pip install 'hal-ops[hub]'") from None
        if path not in self._open:
            try:
                self._open[path] = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise InvalidInput(f"{path} is missing, cut short or damaged: {error}") from None
        return self._open[path]


def as_floats(matrix: Matrix) -> Tensor:
    """The weights that a matrix stands for. Float ones are neither copied nor widened."""
    return matrix.values if matrix.format is FLOAT else matrix.decode()


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _text_name(name: str) -> str:
    """A name as it would be without a vision tower around the text model."""
    return name.removeprefix("model.").removeprefix("language_model.").removeprefix("model.")

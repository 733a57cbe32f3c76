"""Hugging Face safetensors as memory-mapped views, so that a rank reads only the slices that it copies."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from hal import InvalidInput
from hal.models._runner.weight_files import WeightFiles
from hal.models._stored_quant import Storage
from hal.models._stored_quant.matrix import StoredMatrix
from hal.models._stored_quant.module import StoredModule
from hal.models._stored_quant.names import aliases

# Stored beside the weights, and no part of them. Static scales of activations are never used.
_NO_WEIGHT = re.compile(
    r"\.(inv_freq|weight_shape|q_scale|prob_scale)$"
    r"|[._](input_scale|input_global_scale|input_zero_point|activation_scale)$"
)
_CACHE_SCALE = re.compile(r"\.([kv]_scale|kv_scale|[kv]_cache\.scale)$")
_WEIGHT_SUFFIXES = ("", ".weight", ".weight_packed", ".qweight", "_blocks")


class Checkpoint:
    """Tensors go by their names in the text model, as "layers.0.mlp.gate.weight"."""

    def __init__(
        self,
        files: WeightFiles,
        storage: Storage | None,
        has_vision_tower: bool,
        fp8_cache: bool,
        published: Mapping[str, str],
    ) -> None:
        """Only with `fp8_cache` must the scales of the cache be read."""
        self.folder, self._storage, self._has_vision_tower = files.folder, storage, has_vision_tower
        self._published = published
        self._open: dict[Path, Any] = {}
        self._stored = self._locate(files)
        self._unread = {name for name in self._stored if not _NO_WEIGHT.search(name)}
        if not fp8_cache:
            self._unread = {name for name in self._unread if not _CACHE_SCALE.search(name)}
        self._skipped: set[str] = set()
        self.release()

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def holds(self, module: str) -> bool:
        return any(module + suffix in self._stored for suffix in _WEIGHT_SUFFIXES)

    def choose(self, prefix: str, modules: Sequence[str]) -> str:
        """The full name of the first of `modules` that is stored. With none, the first is named in the later error."""
        names = [f"{prefix}.{module}" for module in modules]
        return next(filter(self.holds, names), names[0])

    def peek(self, name: str) -> Tensor:
        if name not in self._stored:
            raise InvalidInput(f"the checkpoint in {self.folder} has no tensor {name}")
        path, stored_name = self._stored[name]
        try:
            return self._file(path).get_tensor(stored_name)
        except AttributeError as error:  # the dtypes of fp4 codes and e8m0 scales
            raise InvalidInput(f"{stored_name} has a dtype that needs a newer torch: {error}") from None

    def floats(self, name: str, *shape: int) -> Tensor:
        tensor = self.read(name, shape)
        if not _is_float(tensor):
            raise InvalidInput(f"{name} is {tensor.dtype}; expected floats of 16 bits or more")
        return tensor

    def matrix(self, module: str, *shape: int, transposed: bool = False) -> StoredMatrix:
        """A module's [..., out, in] weight. A float one is taken as that, whatever the config says."""
        name = self.weight_name(module)
        if not self.holds(module) or (name in self and _is_float(self.peek(name))):
            if transposed:
                return StoredMatrix.of_floats(self.read(name, (*shape[:-2], shape[-1], shape[-2])).mT)
            return StoredMatrix.of_floats(self.read(name, shape))
        storage, names = self._storage, aliases(module, self._has_vision_tower, self._published)
        if storage is None or (layout := storage.layout_of(names) or storage.usual) is None:
            found = self.peek(name).dtype if name in self else "packed"
            raise InvalidInput(f"{name} is {found}, in no format that the config names; expected 16 bits or more")
        return layout.read(StoredModule(self, module, name, shape, transposed), layout)

    def weight_name(self, module: str) -> str:
        """Stacked experts are parameters, and not modules with a weight."""
        return module if module in self._stored else f"{module}.weight"

    def skip(self, module: str) -> None:
        """Note that another rank reads this module."""
        self._skipped.add(module)

    def unread(self, *prefixes: str) -> list[str]:
        """The tensors that start with one of `prefixes`, that hold anything, and that nothing has read."""
        names = [name for name in self._unread if name.startswith(prefixes)]
        own = [name for name in names if name.rpartition(".")[0] not in self._skipped]
        return sorted(name for name in own if self.peek(name).numel())

    def release(self) -> None:
        """Unmap the files, so that pages which have been copied stop counting as this process's memory."""
        self._open.clear()

    def read(self, name: str, shape: Sequence[int] | None = None) -> Tensor:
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
                copies.setdefault(_text_name(stored_name, self._published), []).append((path, stored_name))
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


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _text_name(name: str, published: Mapping[str, str]) -> str:
    """A name as it would be without a vision tower around the text model."""
    for ours, theirs in published.items():
        name = f".{name}".replace(theirs, ours)[1:]  # a leading dot matches the start too
    name = name.removeprefix("model.").removeprefix("language_model.").removeprefix("model.")
    return re.sub(r"^blocks\.", "layers.", name)  # as transformers saves Kimi K2.5's

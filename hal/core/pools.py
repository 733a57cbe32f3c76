"""The memory that ops keep between calls, such as a KV cache, and the writes and copies that any such pool needs."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from hal.core.checks import INTEGERS, check
from hal.core.errors import InvalidInput
from hal.core.graph import compiling
from hal.core.graph.state import can_read, state
from hal.core.graph.tracers import refuse_tracers
from hal.core.memory import Held, any_overlap, plain

PoolT = TypeVar("PoolT", bound="Pool")
Indices = Sequence[int] | Tensor
_LISTED_FASTER = 256  # up to here, Python finds the extremes of indices sooner than a torch op starts
_SIZES = {"num_tokens", "num_sequences", "num_blocks", "block_size", "device"}  # that stand for the tensors in checks


class FixedTensors:
    """Tensors are checked when the object is made and then reach native code, so they cannot be swapped."""

    _held: Held

    def __setattr__(self, name: str, value: object) -> None:
        fields = self.__dict__
        held = fields.get(name, value) if "_held" in fields else value
        if held is not value and (isinstance(held, Tensor) or isinstance(value, Tensor) or name in _SIZES):
            raise AttributeError(f"{name} cannot be replaced; write into it, or make another {type(self).__name__}")
        super().__setattr__(name, value)

    def _fix(self, owner: str, *unnamed: Tensor) -> None:
        """Hold the tensors that are attributes by now, and these."""
        named = {f"{owner}.{k}": v for k, v in vars(self).items() if isinstance(v, Tensor) and not k.startswith("_")}
        others = [tensor for tensor in unnamed if not any(tensor is known for known in named.values())]
        self._held = Held(named | {f"{owner}'s tensor {i}": tensor for i, tensor in enumerate(others)})

    def _verify(self) -> None:
        self._held.verify()
        if state.uses is not None:
            state.uses.memory.add(self._held)


class Pool(FixedTensors):
    """Any number of tensors, each of its own dtype, with one entry for each block or slot along their first axis.

    A subclass's constructor takes the same tensors, by position.
    """

    def __init_subclass__(cls) -> None:
        for name, method in public_methods(cls).items():
            setattr(cls, name, _gated(method))

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = tensors
        self._fix(type(self).__name__, *tensors)
        self._is_aliased = any_overlap(tensors)
        self._traced = tuple(map(compiling.for_trace, tensors))
        self._handle = compiling.register(self)
        compiling.allow_pool(len(tensors))

    def __reduce__(self) -> Any:
        return type(self), self._tensors  # a copy needs a handle of its own

    @property
    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in self._tensors)

    def _apart(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments, with a copy of any tensor that a write to this pool could change while it is read."""
        holds = self._held.holds
        return [_copy(value) if type(value) is Tensor and holds(value) else value for value in arguments]

    def _current(self) -> tuple[Tensor, ...]:
        """The tensors, or in a trace those that stand for them."""
        return self._traced if compiling.is_tracing() else self._tensors

    def _over(self: PoolT, *tensors: Tensor) -> PoolT:
        """The pool that a compiled graph means by these: this one, unless the compiler made copies."""
        if list(map(Tensor.data_ptr, tensors)) == list(map(Tensor.data_ptr, self._tensors)):
            return self
        return self._with(*tensors)

    def _with(self: PoolT, *tensors: Tensor) -> PoolT:
        """A pool like this one over other tensors."""
        return type(self)(*tensors)


def public_methods(cls: type) -> Mapping[str, Callable[..., Any]]:
    """Those that the class itself defines."""
    own = {name: value for name, value in vars(cls).items() if inspect.isfunction(value)}
    return {name: method for name, method in own.items() if name == "__call__" or not name.startswith("_")}


def _gated(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def gated(self: Pool, *args: Any, **kwargs: Any) -> Any:
        if compiling.is_tracing():
            return method(self, *args, **kwargs)
        refuse_tracers(method.__qualname__)
        self._verify()
        if kwargs:
            kwargs = dict(zip(kwargs, self._apart(list(kwargs.values())), strict=True))
        return method(self, *self._apart(args), **kwargs)

    return gated


def _copy(tensor: Tensor) -> Tensor:
    return plain("an input", tensor).detach().clone()


def put_rows(pool: Tensor, index: Sequence[Tensor], rows: Tensor, valid: Tensor) -> None:
    """`pool[index] = rows` for the valid rows only, with fixed shapes and no sync.

    An invalid row repeats a valid row's write, or, if there is none, writes the pool's first entry back.
    """
    first = valid.int().argmax(0, keepdim=True)
    source = torch.where(valid, torch.arange(valid.shape[0], device=valid.device), first)
    any_valid = valid[first]
    targets = tuple(torch.where(any_valid, axis[source], 0) for axis in index)
    pool[targets] = torch.where(any_valid.view([1] * rows.dim()), rows[source], pool[(0,) * len(index)])


def check_indices(
    name: str, values: Indices, count: int, device: torch.device, *, skip_negative: bool = False
) -> Tensor:
    """Indices as a tensor. Their range is checked wherever that takes no sync."""
    tensor = values
    if not isinstance(tensor, Tensor):
        try:
            tensor = torch.tensor(values) if len(values) else torch.zeros(0, dtype=torch.int64)
        except (TypeError, ValueError, RuntimeError):
            raise InvalidInput(f"{name} is {values!r}; expected a list or tensor of integers") from None
    tensor = check(name, tensor, (None,), INTEGERS, device if tensor is values else tensor.device)
    if can_read(tensor) and (length := tensor.shape[0]):
        few = tensor.tolist() if length <= _LISTED_FASTER else [extreme.item() for extreme in tensor.aminmax()]
        low, high = min(few), max(few)
        if high >= count or (low < 0 and not skip_negative):
            raise InvalidInput(
                f"{name} holds {high if high >= count else low}, which is out of range; expected 0 to {count - 1}"
            )
    return tensor if tensor is values and tensor.dtype is torch.int64 else tensor.to(device, torch.int64)


def copy_entries(pools: Iterable[Tensor], source: Indices, destination: Indices) -> None:
    """Copy along the first axis, reading every source before any write."""
    pools = [plain("the pool", pool) for pool in pools]
    count, device = len(pools[0]), pools[0].device
    sources = check_indices("source", source, count, device)
    destinations = check_indices("destination", destination, count, device)
    if len(sources) != len(destinations):
        raise InvalidInput(f"destination has {len(destinations)} entries; expected {len(sources)}, as source has")
    for pool in pools:
        pool[destinations] = pool[sources]


def check_no_overlap(name: str, pool: Tensor) -> None:
    """Refuse a pool in which two elements share memory, as after `expand`."""
    span = 1
    for stride, length in sorted(zip(pool.stride(), pool.shape, strict=True)):
        if length > 1:
            if stride < span:
                raise InvalidInput(
                    f"{name} has strides {pool.stride()}, so its elements overlap; expected writable memory"
                )
            span += stride * (length - 1)

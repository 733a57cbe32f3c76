"""What all specs share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

import torch

from hal.core.types import FLOAT_DTYPES, Count, Model, Scalar

if TYPE_CHECKING:
    from hal.core.capabilities import Capabilities

OpT = TypeVar("OpT", covariant=True)
SpecT = TypeVar("SpecT", bound="Spec[Any]")


@dataclass(frozen=True)
class Option:
    """A trait that a kernel must opt into: one that says nothing about it gets only `plain`.

    So a field added to a spec later never reaches a kernel written earlier.
    """

    plain: Scalar
    choices: tuple[Scalar, ...] | None = None  # None: any number


Options = Mapping[str, Option]
FLAG = Option(False, (False, True))
DTYPE = Option(None, tuple(FLOAT_DTYPES))


@dataclass(frozen=True)
class Weight:
    """A tensor that `build` takes.

    A kernel gets a "matrix" as it came, a "vector" as contiguous float32 and an "index" as contiguous int32.
    """

    shape: tuple[int | None, ...]  # None: any length
    kind: Literal["matrix", "vector", "index"] = "vector"
    dtype: torch.dtype | None = None  # None: any float dtype, or for an index int32 or int64
    required: bool = True
    index_range: tuple[int, int] | None = None


class Spec(Model, Generic[OpT]):
    """Everything that decides which kernel runs an op."""

    op: ClassVar[str]
    options: ClassVar[Options]
    sizes: ClassVar[tuple[str, ...]]

    max_tokens: Count | None = None
    capture: bool = False

    def traits(self) -> dict[str, Scalar]:
        """The flat description that kernels' limits are held against."""
        raise NotImplementedError

    def tensors(self) -> dict[str, Weight]:
        """The tensors that `build` takes."""
        raise NotImplementedError

    def parts(self) -> dict[str, Spec[Any]]:
        """The finer ops that a composed kernel runs."""
        return {}

    def replace(self: SpecT, **changes: Any) -> SpecT:
        """A validated copy with some fields changed."""
        return self.model_copy(update=changes)

    def _fields(self, *names: str) -> dict[str, Scalar]:
        return {name: getattr(self, name) for name in (*names, "max_tokens")}

    def _shared_fields(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "capture": self.capture}

    def _strictest(self, *nested: Spec[Any]) -> dict[str, Any]:
        bounds = [spec.max_tokens for spec in (self, *nested) if spec.max_tokens is not None]
        return {"max_tokens": min(bounds, default=None), "capture": any(spec.capture for spec in (self, *nested))}

    def _settled(self: SpecT, capabilities: Capabilities) -> SpecT:
        """This spec with the choices that it leaves to the backend made."""
        return self

    def _implied_by(self: SpecT, arguments: Mapping[str, Any]) -> SpecT:
        """This spec with what `build`'s optional arguments imply filled in."""
        return self

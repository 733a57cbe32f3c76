"""What all specs share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

import torch

from hal.core.types import FLOAT_DTYPES, Count, Model, Scalar, dtype_name

if TYPE_CHECKING:
    from hal.core.capabilities import Capabilities

OpT = TypeVar("OpT", covariant=True)
SpecT = TypeVar("SpecT", bound="Spec[Any]")


@dataclass(frozen=True)
class Option:
    """A trait that a kernel must opt into: one that says nothing about it gets only `plain`.

    So a field added to a spec later never reaches a kernel written earlier. Neither does a value: `all_options` gives
    a kernel only what the revision that it names had.
    """

    plain: Scalar
    choices: tuple[Scalar, ...] | None = None  # None: any number
    revision: int = 1  # that added the option
    added: Mapping[Scalar, int] = field(default_factory=dict)  # the revision of each choice that came later
    superset: Scalar = None  # a choice that includes the others which are no newer than it

    def revision_of(self, value: Scalar) -> int:
        return self.added.get(value, self.revision)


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
    alias: str = ""  # the name of another dtype, whose bytes are viewed as `dtype`
    is_divisor: bool = False  # it is positive and finite, and one number may stand for all of it


class Spec(Model, Generic[OpT]):
    """Everything that decides which kernel runs an op."""

    op: ClassVar[str]
    options: ClassVar[Options]
    sizes: ClassVar[tuple[str, ...]]
    free: ClassVar[tuple[str, ...]] = ()
    """The fields that are no trait, since every kernel takes any value. A nested one is written "rope.theta"."""

    max_tokens: Count | None = None
    capture: bool = False

    def traits(self) -> dict[str, Scalar]:
        """The flat description that kernels' limits are held against.

        These are the fields that `sizes` and `options` name. A spec adds the traits that it derives.
        """
        traits: dict[str, Scalar] = {}
        fields = type(self).model_fields
        for name in (*self.sizes, *self.options):
            if name in fields:
                value = getattr(self, name)
                if isinstance(value, Scalar):
                    traits[name] = value
                elif isinstance(value, torch.dtype):
                    traits[name] = dtype_name(value)
        return traits

    def tensors(self) -> dict[str, Weight]:
        """The tensors that `build` takes."""
        raise NotImplementedError

    def parts(self) -> dict[str, Spec[Any]]:
        """The finer ops that a composed kernel runs."""
        return {}

    def replace(self: SpecT, **changes: Any) -> SpecT:
        """A validated copy with some fields changed."""
        return self.model_copy(update=changes)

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

    def _group_fields(self) -> Mapping[str, set[str]]:
        """The process groups that `build` takes, each with the fields that it divides among its ranks."""
        return {}

    def _on_rank(self, tensors: dict[str, torch.Tensor], groups: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The tensors as this rank's kernel is to get them."""
        return tensors

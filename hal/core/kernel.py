"""The base of every kernel: the vendor's side of an op."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic

from torch import Tensor

from hal.core.limits import Claims, FiniteSlots, GraphLevel, Limit, check_limits
from hal.core.spec import Spec, SpecT

if TYPE_CHECKING:
    from hal.runtime.backend import Backend


@dataclass(frozen=True)
class Offer:
    """A kernel class with what it claims. Made by `Kernel.declare`."""

    claims: Claims
    kernel: type[Kernel[Any]]


class Kernel(Generic[SpecT]):
    """Runs one spec on one set of weights.

    Arguments arrive checked, with at least one token, and may be strided views. A kernel changes none of them
    except caches and states, and returns tensors of their own.
    """

    spec_type: ClassVar[type[Spec[Any]]]
    composed: ClassVar[bool] = False
    _watches_weights: ClassVar[bool] = False  # it notices by itself that a weight's memory was freed

    def __init__(self, spec: SpecT, tensors: dict[str, Tensor], backend: Backend, groups: Mapping[str, Any]) -> None:
        self.spec = spec
        self.tensors = tensors
        self.given = frozenset(tensors)
        self.backend = backend
        self.device = backend.device
        self.plugin: Any = backend._plugin
        self.groups = groups
        self.prepare()

    def prepare(self) -> None:
        """Pack `self.tensors`, once. Never write to them: they may be the caller's."""

    def weights(self) -> dict[str, Tensor]:
        """The matrices in their canonical layout. Override it if `prepare` drops any from `self.tensors`."""
        return self.tensors

    @classmethod
    def large_calls(cls, spec: SpecT) -> Sequence[tuple[int, bool, int]]:
        """More calls for a trial on the real device, to reach paths that are too far out to declare as `switches`.

        Each is (tokens, whether it is a decode step, how many earlier tokens its first sequence has).
        """
        return ()

    def _build_part(self, role: str, prefix: str = "") -> Any:
        """Hand a part of a composed kernel its tensors, which the whole then no longer holds."""
        spec = self.spec.parts()[role]
        tensors = {name: self.tensors.pop(prefix + name) for name in spec.tensors() if prefix + name in self.tensors}
        return self.backend.build(spec, **{name: value[None] if prefix else value for name, value in tensors.items()})

    @classmethod
    def declare(
        cls,
        name: str,
        limits: Mapping[str, Limit],
        *,
        graph: GraphLevel = "none",
        switches: Sequence[int] = (),
        batch_invariant: bool = False,
        host_lengths: bool = False,
        proven: bool = False,
        finite_slots: FiniteSlots = "seen",
    ) -> Offer:
        """Offer this class as a kernel. `limits` is keyed by trait; `Claims` explains the rest."""
        check_limits(name, cls.spec_type, limits)
        claims = Claims(
            op=cls.spec_type.op,
            name=name,
            limits=dict(limits),
            graph=graph,
            switches=tuple(switches),
            batch_invariant=batch_invariant,
            host_lengths=host_lengths,
            proven=proven,
            composed=cls.composed,
            finite_slots=finite_slots,
        )
        return Offer(claims, cls)

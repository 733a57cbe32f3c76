"""All that hal needs to know about an op."""

from dataclasses import dataclass
from typing import Any

from hal.core.kernel import Kernel, Offer
from hal.core.limits import NEWEST, Limit, all_options
from hal.core.op import Op
from hal.core.spec import Spec
from hal.ops.sample import Sample

PORTABLE = "portable"


@dataclass(frozen=True)
class OpDefinition:
    """One op, as the registry lists it."""

    op_type: type[Op[Any, Any]]
    portable: tuple[Offer, ...]
    """The kernels that end every backend's list for this op, best first. `portable_offer` makes one."""
    sample_type: type[Sample[Any]]

    @property
    def spec_type(self) -> type[Spec[Any]]:
        return self.portable[0].kernel.spec_type

    @property
    def name(self) -> str:
        return self.spec_type.op


def portable_offer(kernel: type[Kernel[Any]], **limits: Limit) -> Offer:
    """Offer a kernel of the portable tier, which takes every option but for `limits`."""
    name = "composed" if kernel.composed else PORTABLE
    limits = all_options(kernel.spec_type, revision=NEWEST) | limits
    claims = kernel.declare(name, limits, graph="any", proven=True).claims
    return Offer(claims.model_copy(update={"native": False}), kernel)

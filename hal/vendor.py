"""What a backend is written with. docs/backends.md is the guide."""

from hal.core.capabilities import Target
from hal.core.graph.state import Extent, is_capturing, launch
from hal.core.graph.tape import Step, Tape
from hal.core.kernel import Kernel, Offer
from hal.core.limits import ANY, Claims, Limit, all_options, one_of
from hal.formats.matrix import Matrix
from hal.ops.attention.spec import AttentionKernel
from hal.ops.deltanet.spec import DeltaNetKernel
from hal.ops.experts.spec import ExpertsKernel
from hal.ops.linear.spec import LinearKernel
from hal.ops.moe.exchange import AllToAllExchange, Exchange
from hal.ops.moe.spec import MoEKernel, Reduced
from hal.ops.norm.spec import NormKernel
from hal.ops.qkv.spec import QKVKernel
from hal.ops.router.spec import RouterKernel
from hal.runtime.plugin import Plugin, Replay

__all__ = [
    "ANY",
    "AllToAllExchange",
    "AttentionKernel",
    "Claims",
    "DeltaNetKernel",
    "Exchange",
    "ExpertsKernel",
    "Extent",
    "Kernel",
    "Limit",
    "LinearKernel",
    "Matrix",
    "MoEKernel",
    "NormKernel",
    "Offer",
    "Plugin",
    "QKVKernel",
    "Reduced",
    "Replay",
    "RouterKernel",
    "Step",
    "Tape",
    "Target",
    "all_options",
    "is_capturing",
    "launch",
    "one_of",
]

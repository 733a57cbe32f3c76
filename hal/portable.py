"""Every op in plain torch, for any device: the fallback tier.

A vendor whose SDK covers one stage of an op can subclass these and override that stage.
"""

from hal.ops.deltanet.portable import PortableDeltaNet
from hal.ops.experts.portable import activate
from hal.ops.moe.portable import ComposedMoE
from hal.ops.qkv.portable import PortableQKV

__all__ = ["ComposedMoE", "PortableDeltaNet", "PortableQKV", "activate"]

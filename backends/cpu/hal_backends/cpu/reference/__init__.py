"""The oracle: every op as plain loops in float64, from the same rounded inputs, rounded once at the end."""

from collections.abc import Sequence
from typing import Any

import torch

from hal.vendor import Kernel, Offer, Plugin, Target, all_options, one_of
from hal_backends.cpu.reference import (
    attention,
    deltanet,
    experts,
    hyper_connection,
    indexer,
    latent_attention,
    latent_qkv,
    linear,
    mamba2,
    merge,
    mlp,
    moe,
    norm,
    pooled_attention,
    pooling,
    qkv,
    router,
)

__all__ = ["ReferencePlugin"]

KERNELS: list[type[Kernel[Any]]] = [
    router.Router,
    experts.Experts,
    moe.MoE,
    mlp.MLP,
    linear.Linear,
    norm.Norm,
    attention.Attention,
    qkv.QKV,
    merge.Merge,
    deltanet.DeltaNet,
    mamba2.Mamba2,
    latent_attention.LatentAttention,
    latent_qkv.LatentQKV,
    indexer.Indexer,
    pooling.Pooling,
    hyper_connection.HyperConnection,
    pooled_attention.PooledAttention,
]


class ReferencePlugin(Plugin):
    interface = 1
    priority = None

    def probe(self, device: torch.device | None) -> Target:
        return Target(device="cpu", chip="any CPU", sdk=f"torch {torch.__version__}")

    def kernels(self, target: Target) -> Sequence[Offer]:
        offers = []
        for kernel in KERNELS:
            limits = all_options(kernel.spec_type, revision=2)
            if kernel is moe.MoE:
                limits["expert_parallel"] = one_of(False)  # the composed kernel does the exchange
            offers.append(kernel.declare("reference", limits, graph="any", proven=True))
        return offers

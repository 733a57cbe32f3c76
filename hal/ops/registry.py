"""The only list of ops. Another package adds one through a `hal.ops` entry point that names its `OpDefinition`."""

import warnings
from typing import Any

from stevedore.named import NamedExtensionManager

from hal.core.errors import InvalidInput
from hal.core.limits import one_of
from hal.core.random import Random
from hal.core.spec import Spec
from hal.ops.attention.portable import PortableAttention
from hal.ops.attention.sample import AttentionSample
from hal.ops.attention.spec import Attention
from hal.ops.definition import OpDefinition, portable_offer
from hal.ops.deltanet.portable import PortableDeltaNet
from hal.ops.deltanet.sample import DeltaNetSample
from hal.ops.deltanet.spec import DeltaNet
from hal.ops.experts.portable import PortableExperts
from hal.ops.experts.sample import ExpertsSample
from hal.ops.experts.spec import Experts
from hal.ops.hyper_connection.portable import PortableHyperConnection
from hal.ops.hyper_connection.sample import HyperConnectionSample
from hal.ops.hyper_connection.spec import HyperConnection
from hal.ops.indexer.portable import PortableIndexer
from hal.ops.indexer.sample import IndexerSample
from hal.ops.indexer.spec import Indexer
from hal.ops.latent_attention.portable import PortableLatentAttention
from hal.ops.latent_attention.sample import LatentAttentionSample
from hal.ops.latent_attention.spec import LatentAttention
from hal.ops.latent_qkv.portable import ComposedLatentQKV, PortableLatentQKV
from hal.ops.latent_qkv.sample import LatentQKVSample
from hal.ops.latent_qkv.spec import LatentQKV
from hal.ops.linear.portable import PortableLinear
from hal.ops.linear.sample import LinearSample
from hal.ops.linear.spec import Linear
from hal.ops.mamba2.portable import PortableMamba2
from hal.ops.mamba2.sample import Mamba2Sample
from hal.ops.mamba2.spec import Mamba2
from hal.ops.merge.portable import PortableMerge
from hal.ops.merge.sample import MergeSample
from hal.ops.merge.spec import Merge
from hal.ops.mlp.portable import ComposedMLP
from hal.ops.mlp.sample import MLPSample
from hal.ops.mlp.spec import MLP
from hal.ops.moe.portable import ComposedMoE
from hal.ops.moe.sample import MoESample
from hal.ops.moe.spec import MoE
from hal.ops.norm.portable import PortableNorm
from hal.ops.norm.sample import NormSample
from hal.ops.norm.spec import Norm
from hal.ops.pooled_attention.portable import ComposedPooledAttention
from hal.ops.pooled_attention.sample import PooledAttentionSample
from hal.ops.pooled_attention.spec import PooledAttention
from hal.ops.pooling.portable import PortablePooling
from hal.ops.pooling.sample import PoolingSample
from hal.ops.pooling.spec import Pooling
from hal.ops.qkv.portable import ComposedQKV, PortableQKV
from hal.ops.qkv.sample import QKVSample
from hal.ops.qkv.spec import QKV
from hal.ops.router.portable import PortableRouter
from hal.ops.router.sample import RouterSample
from hal.ops.router.spec import Router
from hal.ops.sample import Sample

GROUP = "hal.ops"

_BUILT_IN = (
    OpDefinition(Router, (portable_offer(PortableRouter),), RouterSample),
    OpDefinition(Experts, (portable_offer(PortableExperts),), ExpertsSample),
    OpDefinition(MoE, (portable_offer(ComposedMoE),), MoESample),
    OpDefinition(MLP, (portable_offer(ComposedMLP),), MLPSample),
    OpDefinition(Linear, (portable_offer(PortableLinear),), LinearSample),
    OpDefinition(Norm, (portable_offer(PortableNorm),), NormSample),
    OpDefinition(Attention, (portable_offer(PortableAttention),), AttentionSample),
    OpDefinition(
        QKV,
        (portable_offer(ComposedQKV), portable_offer(PortableQKV, projected=one_of(True), output_gate=one_of(False))),
        QKVSample,
    ),
    OpDefinition(Merge, (portable_offer(PortableMerge),), MergeSample),
    OpDefinition(DeltaNet, (portable_offer(PortableDeltaNet),), DeltaNetSample),
    OpDefinition(Mamba2, (portable_offer(PortableMamba2),), Mamba2Sample),
    OpDefinition(LatentAttention, (portable_offer(PortableLatentAttention),), LatentAttentionSample),
    OpDefinition(
        LatentQKV,
        (portable_offer(ComposedLatentQKV), portable_offer(PortableLatentQKV, projected=one_of(True))),
        LatentQKVSample,
    ),
    OpDefinition(Indexer, (portable_offer(PortableIndexer),), IndexerSample),
    OpDefinition(Pooling, (portable_offer(PortablePooling),), PoolingSample),
    OpDefinition(HyperConnection, (portable_offer(PortableHyperConnection),), HyperConnectionSample),
    OpDefinition(PooledAttention, (portable_offer(ComposedPooledAttention),), PooledAttentionSample),
)


def definitions() -> dict[str, OpDefinition]:
    """Every op by name. An entry point that is at fault gives a warning and is passed over."""
    found = {definition.name: definition for definition in _BUILT_IN}
    for entry in sorted(NamedExtensionManager(GROUP, names=[]).list_entry_points(), key=lambda entry: entry.value):
        try:
            definition = entry.load()
            if not isinstance(definition, OpDefinition):
                raise TypeError(f"it is {type(definition).__name__}; expected an OpDefinition")
            if found.setdefault(definition.name, definition) is not definition:
                raise ValueError(f"another op is named {definition.name!r}")
        except Exception as error:
            warnings.warn(f"op {entry.value} is ignored: {error!r}; repair or uninstall its package", stacklevel=2)
    return found


def definition_of(spec: Spec[Any]) -> OpDefinition:
    """The op that `spec` describes."""
    if not isinstance(spec, Spec):
        raise InvalidInput(f"spec is {type(spec).__name__}; expected a spec, such as hal.ExpertsSpec")
    known = definitions()
    for definition in known.values():
        if isinstance(spec, definition.spec_type) and spec.op == definition.name:
            return definition
    raise InvalidInput(
        f"{type(spec).__name__} is the spec of no op that hal knows ({', '.join(known)}); "
        f"a package adds an op through a {GROUP!r} entry point"
    )


def sample_of(spec: Spec[Any], random: Random | None = None) -> Sample[Any]:
    return definition_of(spec).sample_type(spec, random or Random())

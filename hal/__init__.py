"""One vendor-neutral interface for the MoE and attention ops of LLM inference."""

from importlib.metadata import version as _version

from hal.core.batch import Batch, Bucket, HostLengths
from hal.core.capabilities import Capabilities, Support
from hal.core.errors import (
    BackendUnavailable,
    CaptureError,
    CollectiveError,
    FallbackWarning,
    HalError,
    InvalidInput,
    Unsupported,
)
from hal.core.op import Op
from hal.core.spec import Spec
from hal.formats.quant import QuantSpec
from hal.ops.attention.cache import KVCache
from hal.ops.attention.spec import Attention, AttentionSpec
from hal.ops.deltanet.spec import DeltaNet, DeltaNetSpec, DeltaNetState
from hal.ops.experts.spec import ActivationSpec, Experts, ExpertsSpec
from hal.ops.hyper_connection.spec import HyperConnection, HyperConnectionSpec
from hal.ops.indexer.cache import IndexerCache
from hal.ops.indexer.spec import Indexer, IndexerSpec
from hal.ops.latent_attention.cache import LatentCache
from hal.ops.latent_attention.spec import LatentAttention, LatentAttentionSpec
from hal.ops.latent_qkv.spec import LatentQKV, LatentQKVSpec
from hal.ops.linear.spec import Linear, LinearSpec
from hal.ops.mamba2.spec import Mamba2, Mamba2Spec
from hal.ops.merge.spec import Merge, MergeSpec
from hal.ops.mlp.spec import MLP, MLPSpec
from hal.ops.moe.spec import MoE, MoESpec, SharedExpertSpec
from hal.ops.norm.spec import Norm, NormSpec
from hal.ops.pooled_attention.spec import PooledAttention, PooledAttentionSpec
from hal.ops.pooling.spec import Pooling, PoolingSpec, PoolingState
from hal.ops.qkv.rope import LinearScaling, Llama3Scaling, ProportionalScaling, RopeSpec, YarnScaling
from hal.ops.qkv.spec import QKV, QKNormSpec, QKVSpec
from hal.ops.qkv.temperature import QueryTemperature
from hal.ops.quantize import quantize
from hal.ops.recurrent.state import RecurrentState
from hal.ops.router.spec import Router, RouterSpec
from hal.runtime.backend import Backend
from hal.runtime.discovery import BackendStatus, get_backend, known_capabilities, list_backends
from hal.runtime.graph_runner import GraphRunner
from hal.runtime.module import OpModule

__version__ = _version("hal-ops")

__all__ = [
    "MLP",
    "QKV",
    "ActivationSpec",
    "Attention",
    "AttentionSpec",
    "Backend",
    "BackendStatus",
    "BackendUnavailable",
    "Batch",
    "Bucket",
    "Capabilities",
    "CaptureError",
    "CollectiveError",
    "DeltaNet",
    "DeltaNetSpec",
    "DeltaNetState",
    "Experts",
    "ExpertsSpec",
    "FallbackWarning",
    "GraphRunner",
    "HalError",
    "HostLengths",
    "HyperConnection",
    "HyperConnectionSpec",
    "Indexer",
    "IndexerCache",
    "IndexerSpec",
    "InvalidInput",
    "KVCache",
    "LatentAttention",
    "LatentAttentionSpec",
    "LatentCache",
    "LatentQKV",
    "LatentQKVSpec",
    "Linear",
    "LinearScaling",
    "LinearSpec",
    "Llama3Scaling",
    "MLPSpec",
    "Mamba2",
    "Mamba2Spec",
    "Merge",
    "MergeSpec",
    "MoE",
    "MoESpec",
    "Norm",
    "NormSpec",
    "Op",
    "OpModule",
    "PooledAttention",
    "PooledAttentionSpec",
    "Pooling",
    "PoolingSpec",
    "PoolingState",
    "ProportionalScaling",
    "QKNormSpec",
    "QKVSpec",
    "QuantSpec",
    "QueryTemperature",
    "RecurrentState",
    "RopeSpec",
    "Router",
    "RouterSpec",
    "SharedExpertSpec",
    "Spec",
    "Support",
    "Unsupported",
    "YarnScaling",
    "get_backend",
    "known_capabilities",
    "list_backends",
    "quantize",
]

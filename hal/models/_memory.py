"""How many bytes a model's specs stand for. A kernel's own copies and scratch are not counted."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from hal import Spec
from hal.core.spec import Weight
from hal.models._specs import ModelSpecs


def tensor_bytes(weight: Weight, float_bytes: int) -> int:
    """`float_bytes` is for matrices that may come in any float dtype."""
    itemsize = weight.dtype.itemsize if weight.dtype else float_bytes if weight.kind == "matrix" else 4
    return math.prod(length or 0 for length in weight.shape) * itemsize


def weight_bytes(specs: ModelSpecs) -> int:
    """On one rank, with the embeddings."""
    ops: Counter[Spec[Any]] = Counter(spec for layer in (*specs.layers, specs.final) for spec in layer.values())
    size = specs.dtype.itemsize
    total = sum(count * tensor_bytes(weight, size) for spec, count in ops.items() for weight in spec.tensors().values())
    shared = specs.tied_embeddings and specs.final["head"].quant is None
    return total + specs.ngram_elements * size + (0 if shared else specs.vocab_size * specs.hidden_size * size)


def cache_bytes_per_token(specs: ModelSpecs) -> int:
    """Keys and values of all layers on one rank."""
    return sum(getattr(spec, "cache_bytes_per_token", 0) for layer in specs.layers for spec in layer.values())

"""Tiny DeepSeek models whose cached rows have the published widths, which the SDKs' latent kernels need."""

from collections import defaultdict

import pytest
import torch

SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}


def deepseek_kernels(backend, family, graph):
    """Checks the model against transformers, and returns the kernels that ran, by op."""
    pytest.importorskip("transformers")
    from hal.models.testing import assert_matches_transformers

    sizes = SIZES | ({"index_head_dim": 64, "index_topk": 9} if family == "deepseek_v32" else {})
    supports = assert_matches_transformers(backend, family, dtype=torch.bfloat16, sizes=sizes, steps=6, graph=graph)
    kernels = defaultdict(set)
    while supports:
        support = supports.pop()
        supports += support.parts.values()
        kernels[support.op].add(support.kernel)
    return kernels

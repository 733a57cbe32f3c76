import pytest
import torch


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "quant", "graph"),
    [
        ("qwen3_moe", torch.float32, None, False),
        ("qwen3_moe", torch.bfloat16, "w8a8", True),
        ("qwen3_5_moe", torch.float32, None, True),
        ("qwen3_5_moe", torch.bfloat16, None, False),
    ],
)
def test_small_models_match_transformers(backend, family, dtype, quant, graph):
    pytest.importorskip("transformers")
    from hal.models.testing import assert_matches_transformers

    supports = assert_matches_transformers(backend, family, dtype=dtype, quant=quant, graph=graph, steps=3)
    assert all(support.native for support in supports)
    assert {"moe", "attention", "qkv", "norm"} <= {support.op for support in supports}

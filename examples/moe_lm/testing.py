from hal.models.testing import (
    SIZES,
    assert_close,
    assert_matches_transformers,
    ops_of,
    random_checkpoint,
    row_errors,
    stepped_logits,
)

__all__ = [
    "SIZES",
    "assert_close",
    "assert_matches_transformers",
    "ops_of",
    "random_checkpoint",
    "row_errors",
    "stepped_logits",
]

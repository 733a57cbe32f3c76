"""What passes from layer to layer beside the hidden states."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class Handover:
    """The decoder makes one for each step."""

    token_ids: Tensor | None
    """None if the step was given embeddings."""
    indices: Tensor | None = None
    """The latest indexer's choice, for the layers that share it."""

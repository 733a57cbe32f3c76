"""What passes from layer to layer beside the hidden states."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Handover:
    """The decoder makes one for each step."""

    token_ids: Tensor | None
    """None if the step was given embeddings."""
    marks: dict[str, Tensor] = field(default_factory=dict)
    """The step's `drafts`, `save_lens` and `save_slots`, if given: keywords for every op with a state."""
    indices: Tensor | None = None
    """The latest indexer's choice, for the layers that share it."""

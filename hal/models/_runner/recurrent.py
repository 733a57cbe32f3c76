"""What the mixers with a recurrent state share."""

from __future__ import annotations

from typing import Any

from torch import Tensor

import hal


class RecurrentMixer:
    """A mixer that has `commit` is called with the step's marks as keywords."""

    op: Any

    def new_cache(self, num_blocks: int, num_slots: int) -> hal.RecurrentState:
        return self.op.new_state(num_slots)

    def commit(self, state: hal.RecurrentState, batch: hal.Batch, accepted: Tensor) -> None:
        self.op.commit(state, batch, accepted)

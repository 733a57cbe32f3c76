"""What the rows of a captured step's outputs stand for, so that a call gets its own and none of the padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from hal.core.errors import InvalidInput


class Rows(NamedTuple):
    """The row counts of a call or a bucket. Without a batch there is only one."""

    tokens: int
    sequences: int


class Outputs:
    """One capture does not always tell: a bucket may have as many sequences as tokens, or as a tensor has columns."""

    def __init__(self, outputs: Any, bucket: Rows, inputs: Sequence[Tensor]) -> None:
        self._leaves, self._tree = tree_flatten(outputs)
        self._bucket = bucket
        if odd := [leaf for leaf in self._leaves if leaf is not None and not isinstance(leaf, Tensor)]:
            raise InvalidInput(
                f"step returned {type(odd[0]).__name__}, which a replay cannot refresh; "
                "expected tensors or None, alone or in tuples, lists and dicts"
            )
        self._tensors: list[Tensor] = [leaf for leaf in self._leaves if leaf is not None]
        # For each tensor, the fields of `Rows` that may count its rows.
        self._kinds = [self._matching(range(2), tensor, tensor, bucket) for tensor in self._tensors]
        is_square = any(tensor.shape[1:2] == (bucket.tokens,) for tensor in (*inputs, *self._tensors))
        self._is_sure = [0 in kinds and not is_square for kinds in self._kinds]

    def is_known_for(self, call: Rows) -> bool:
        for kinds, is_sure in zip(self._kinds, self._is_sure, strict=True):
            count = call[kinds[0]]
            if count != call[kinds[-1]] or not (is_sure or count == self._bucket[kinds[0]]):
                return False
        return True

    def learn(self, outputs: Any, call: Rows) -> None:
        """From what the step returns eagerly for a call of these counts."""
        leaves, tree = tree_flatten(outputs)
        if tree != self._tree or [leaf is None for leaf in leaves] != [leaf is None for leaf in self._leaves]:
            raise InvalidInput("what step returns depends on the number of rows; expected the same tensors each time")
        for i, found in enumerate(leaf for leaf in leaves if leaf is not None):
            kinds = self._kinds[i] = self._matching(self._kinds[i], found, self._tensors[i], call)
            self._is_sure[i] |= call[kinds[0]] != self._bucket[kinds[0]]

    def of(self, call: Rows) -> Any:
        cut = (tensor[: call[kinds[0]]] for tensor, kinds in zip(self._tensors, self._kinds, strict=True))
        return tree_unflatten([None if leaf is None else next(cut) for leaf in self._leaves], self._tree)

    @staticmethod
    def _matching(kinds: Sequence[int], found: Tensor, captured: Tensor, rows: Rows) -> list[int]:
        if matching := [kind for kind in kinds if found.shape == (rows[kind], *captured.shape[1:])]:
            return matching
        others = f", or {rows.sequences}, one per sequence" if rows.sequences != rows.tokens else ""
        raise InvalidInput(
            f"step returned shape {list(found.shape)}; expected {rows.tokens} rows, one per token{others}, "
            "and no other axis that depends on their number"
        )

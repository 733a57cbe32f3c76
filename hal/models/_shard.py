"""Which heads, channels and experts one rank holds."""

from __future__ import annotations

from pydantic import NonNegativeInt, model_validator

from hal.core.errors import InvalidInput
from hal.core.types import Count, Model


class Shard(Model):
    """One rank's place in a grid of `tp_size` tensor-parallel by `ep_size` expert-parallel ranks."""

    tp_size: Count = 1
    ep_size: Count = 1
    tp_rank: NonNegativeInt = 0
    ep_rank: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check(self) -> Shard:
        for kind, rank, size in (("tp", self.tp_rank, self.tp_size), ("ep", self.ep_rank, self.ep_size)):
            if rank >= size:
                raise ValueError(f"{kind}_rank is {rank}; expected less than {kind}_size, {size}")
        return self

    def heads(self, count: int) -> range:
        """An equal share of `count` heads."""
        if count % self.tp_size:
            raise InvalidInput(f"tp_size is {self.tp_size}; expected a divisor of the model's {count} heads")
        return self.channels(count)

    def kv_heads(self, count: int) -> range:
        """The KV heads that this rank's query heads read. With more ranks than heads, neighbours hold the same one."""
        if count % self.tp_size == 0:
            return self.channels(count)
        if self.tp_size % count:
            raise InvalidInput(f"tp_size is {self.tp_size}; expected a divisor or multiple of the {count} KV heads")
        head = self.tp_rank * count // self.tp_size
        return range(head, head + 1)

    def channels(self, count: int, block: int = 1) -> range:
        """A share of an intermediate size, in whole blocks. Where they do not divide, the first ranks hold one more."""
        things = "channels" if block == 1 else f"blocks of {block} channels"
        blocks = _share(-(-count // block), things, self.tp_rank, self.tp_size, "tp_size")
        return range(blocks.start * block, min(blocks.stop * block, count))

    def experts(self, count: int) -> range:
        """A share of the experts. Where they do not divide, the first ranks hold one more."""
        return _share(count, "experts", self.ep_rank, self.ep_size, "ep_size")


def _share(count: int, things: str, rank: int, ranks: int, name: str) -> range:
    if ranks > count:
        raise InvalidInput(f"{name} is {ranks}; expected at most the model's {count} {things}")
    each, extra = divmod(count, ranks)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))

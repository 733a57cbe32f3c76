"""Reads a dense attention mask as the sequences of a paged batch.

The mask's values decide, not the model's config. Padding on either side or in the middle, packed sequences, sliding
windows, chunks and half-filled static caches then need no code of their own. Any other pattern, such as an
indexer's, becomes a list of chosen keys for each query.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import hal
from hal.integrations.transformers._declining import Declined


class Keys(NamedTuple):
    """A run of keys that sequences attend to a prefix of."""

    row: int
    columns: slice | Tensor
    length: int


class Sequence(NamedTuple):
    keys: int  # an index into `Layout.keys`
    query_len: int
    kv_len: int


class Launch(NamedTuple):
    """The sequences whose keys start equally far into a block of a buffer."""

    shift: int
    batch: hal.Batch
    queries: Tensor | None  # which of the layout's; None for all


@dataclass
class Layout:
    causal: bool
    window: int | None
    keys: list[Keys]
    sequences: list[Sequence]
    queries: Tensor | None = None
    """The rows of the flattened queries that see any key; None if all do."""
    indices: Tensor | None = None
    """Each query's chosen keys, as [queries, top_k] or [queries, kv_heads, top_k]."""

    def page(self, block_size: int, device: torch.device) -> tuple[hal.Batch, list[Tensor], int]:
        """For a copy of the keys: the batch, the cache slots of each run, and the number of blocks."""
        starts = [0, *accumulate(-(-keys.length // block_size) for keys in self.keys)]
        batch = _batch(self.sequences, starts, starts[-1], block_size, device)
        firsts = zip(self.keys, (start * block_size for start in starts), strict=False)
        return batch, [torch.arange(slot, slot + keys.length, device=device) for keys, slot in firsts], starts[-1]

    def page_in_place(
        self, block_size: int, device: torch.device, rows: int, capacity: int, start: int
    ) -> list[Launch] | None:
        """For keys that lie in a buffer, from `start` in each of its rows. None if a run has holes."""
        slots = [row * capacity + start + columns.start for row, columns, _ in self.keys if isinstance(columns, slice)]
        if len(slots) < len(self.keys):
            return None
        groups: dict[int, list[int]] = defaultdict(list)
        for index, sequence in enumerate(self.sequences):
            groups[slots[sequence.keys] % block_size].append(index)
        starts, blocks = [slot // block_size for slot in slots], rows * capacity // block_size
        bounds = [0, *accumulate(sequence.query_len for sequence in self.sequences)]
        launches = []
        for shift, members in groups.items():
            batch = _batch([self.sequences[index] for index in members], starts, blocks, block_size, device)
            queries = None
            if len(groups) > 1:
                queries = torch.tensor([at for i in members for at in range(bounds[i], bounds[i + 1])], device=device)
            launches.append(Launch(shift, batch, queries))
        return launches


def _batch(
    sequences: list[Sequence], starts: list[int], blocks: int, block_size: int, device: torch.device
) -> hal.Batch:
    """Each run of keys fills consecutive blocks, from its entry in `starts`."""
    # Cross-attention can have more queries than keys, and a sequence cannot.
    pieces = [
        (owner, min(kv_len, query_len - done), kv_len)
        for owner, query_len, kv_len in sequences
        for done in range(0, query_len, kv_len)
    ]
    owners, query_lens, kv_lens = zip(*pieces, strict=True)
    first = torch.tensor([starts[owner] for owner in owners], device=device)
    table = first[:, None] + torch.arange(-(-max(kv_lens) // block_size), device=device)
    unused = torch.full((sum(query_lens),), -1, device=device)
    return hal.Batch.from_tensors(
        query_start=torch.tensor([0, *accumulate(query_lens)], device=device),
        kv_lens=torch.tensor(kv_lens, device=device),
        block_table=table.clamp(max=blocks - 1),
        slots=unused,
        positions=torch.zeros_like(unused),
        block_size=block_size,
        decode_only=max(query_lens) == 1,
        max_query_len=max(query_lens),
        max_kv_len=max(kv_lens),
        host=hal.HostLengths(query_lens, kv_lens),
    )


def unmasked(rows: int, queries: int, keys: int, *, causal: bool) -> Layout:
    """With no mask, SDPA aligns the first query with the first key, and a lone query sees every key."""
    if causal and queries > 1:
        if queries > keys:
            raise Declined("it is causal with more queries than keys")
        keys = queries
    runs = [Keys(row, slice(0, keys), keys) for row in range(rows)]
    return Layout(causal or queries == 1, None, runs, [Sequence(row, queries, keys) for row in range(rows)])


def read(mask: Tensor, rows: int, queries: int, keys: int, heads: int, kv_heads: int, *, sparse: bool) -> Layout:
    """`sparse` says that an indexer made the mask, so that a lone query's keys are better named than copied."""
    visible = _as_visible(mask, (rows, heads, queries, keys), kv_heads)
    if visible.shape[1] == 1 and not (sparse and queries == 1) and (layout := _as_runs(visible[:, 0])):
        return layout
    return _as_chosen(visible)


def _as_chosen(visible: Tensor) -> Layout:
    """Every query is a sequence of its own, so that the op's causal mask hides nothing."""
    rows, _, queries, keys = visible.shape
    # A power of two, so that a growing context builds few ops.
    top_k = 1 << max(int(visible.sum(3).max()) - 1, 0).bit_length()
    shown, columns = visible.transpose(1, 2).flatten(0, 1).to(torch.uint8).topk(min(top_k, keys))
    indices = F.pad(columns.int().masked_fill_(shown == 0, -1), (0, max(top_k - keys, 0)), value=-1)
    runs = [Keys(row, slice(0, keys), keys) for row in range(rows)]
    sequences = [Sequence(row, 1, keys) for row in range(rows) for _ in range(queries)]
    return Layout(True, None, runs, sequences, indices=indices.squeeze(1))


def _as_runs(visible: Tensor) -> Layout | None:
    rows, queries, keys = visible.shape
    # Keys that no query sees are left out. Of the rest, each query must see one unbroken run.
    used = visible.any(1)
    rank = used.cumsum(1) - 1
    count = visible.sum(2)
    flags = visible.view(torch.uint8)
    low, high = rank.gather(1, flags.argmax(2)), rank.gather(1, keys - 1 - flags.flip(2).argmax(2))
    live = count > 0
    if not live.any() or (live & (high - low + 1 != count)).any():
        return None

    both = live[:, 1:] & live[:, :-1]
    low_step, high_step = low.diff(), high.diff()
    causal = queries == 1 or bool((both & ((low_step != 0) | (high_step != 0))).any())
    widest = int(count.max())
    slides = both & (low_step == 1) & (high_step == 1) & (count[:, 1:] == widest)
    continues = F.pad(slides | (both & (low_step == 0) & (high_step == int(causal))), (1, 0))

    layout = Layout(
        causal, widest if slides.any() else None, [], [], None if live.all() else live.flatten().nonzero()[:, 0]
    )
    begins = (live & ~continues).flatten().nonzero()[:, 0]
    ends = (live & ~continues.roll(-1, 1)).flatten().nonzero()[:, 0]
    runs: dict[tuple[int, int], int] = {}
    lengths: dict[int, int] = {}
    spans = (begins, ends, low.flatten()[begins], high.flatten()[ends])
    for begin, end, first, last in zip(*(span.tolist() for span in spans), strict=True):
        run = runs.setdefault((begin // queries, first), len(runs))
        lengths[run] = max(lengths.get(run, 0), last - first + 1)
        layout.sequences.append(Sequence(run, end - begin + 1, last - first + 1))
    if sum(lengths.values()) > 4 * rows * keys + 1024:
        return None  # it would take many copies of the keys

    for (row, first), run in runs.items():
        columns = used[row].nonzero()[first : first + lengths[run], 0]
        start, stop = int(columns[0]), int(columns[-1]) + 1
        layout.keys.append(Keys(row, slice(start, stop) if stop - start == len(columns) else columns, len(columns)))
    return layout


def _as_visible(mask: Tensor, shape: tuple[int, int, int, int], kv_heads: int) -> Tensor:
    """[rows, 1 or kv_heads, queries, keys]."""
    if mask.dim() != 4 or any(got not in (1, full) for got, full in zip(mask.shape, shape, strict=True)):
        raise Declined("its mask is not [rows, heads, queries, keys]")
    if mask.shape[1] > 1:
        groups = mask.unflatten(1, (kv_heads, -1))
        if (groups != groups[:, :, :1]).any():
            raise Declined("its mask differs between heads that share their keys")
        mask = groups[:, :, 0]
    if mask.dtype is not torch.bool:
        shown = mask == 0
        # At -1e4, the mildest value that code uses for "hidden", a weight is zero in float32.
        if not mask.is_floating_point() or not (shown | (mask <= -9.9e3)).all():
            raise Declined("its mask adds a bias to the scores")
        mask = shown
    return mask.expand(shape[0], -1, *shape[2:])

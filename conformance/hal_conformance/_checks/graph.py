"""Graph mode, for every kernel that claims it."""

from dataclasses import replace
from typing import Any

import hal
from hal.ops.registry import sample_of
from hal.ops.sample import BatchSample
from hal_conformance._checks.registry import EVERY_OP, Calls, Variants, check
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call
from hal_conformance._scope import Scope

_SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_kv_heads": 1, "heads_per_kv_head": 2, "num_experts": 8}
Lengths = tuple[list[int], list[int]]


def _capturable(scope: Scope) -> Variants:
    """With capture=True, and once without: a kernel that claims graphs can be captured either way."""
    if scope.claims.graph == "none":
        return
    bound = max([64, *(switch + 8 for switch in scope.claims.switches if switch < 1 << 15)])
    specs = list(scope.varied({**_SMALL, "capture": True, "max_tokens": bound}))
    if not scope.is_light:
        specs += [("uncommitted", spec) for _, spec in list(scope.varied(_SMALL))[-1:]]
    for name, spec in specs:
        if (level := scope.graph_level(spec)) != "none":
            replays_prompts = level == "any" and isinstance(sample_of(spec), BatchSample)
            yield name, spec, {"kinds": [True, False] if replays_prompts else [True]}


def _fitting(draw: Draw, lengths: list[Lengths]) -> tuple[int, int]:
    """A table width, and a number of blocks or state slots, that hold each of these batches."""
    size = draw.block_size
    if size is None:
        return 1, max(len(keys) for _, keys in lengths) + 2
    counts = [[-(-length // size) for length in keys] for _, keys in lengths]
    return max(map(max, counts)) + 1, max(map(sum, counts)) + 2


@check(EVERY_OP, _capturable)
def graph_replay(draw: Draw) -> Calls:
    """Replays with changed, shrinking and padded batches are right, also after other calls and captures."""
    draw.steady = True
    source = draw.source(-draw.case.index)
    sizes = draw.path_counts(6)
    if draw.effort.tokens > 100 and not draw.switches:
        sizes.append(draw.fit(40))
    graphs = [(size, decode) for size in sizes for decode in draw.case.extra["kinds"]]
    # Each graph at its full size and then smaller, and at the end the first one again.
    steps = [(graph, tokens) for graph in graphs for tokens in (graph[0], max(1, graph[0] // 3))]
    steps += [(graphs[0], max(1, graphs[0][0] - 1))]
    lengths = [draw.lengths(tokens, decode) for (_, decode), tokens in steps]
    lengths[-1][1][0] += draw.effort.keys // 3
    width, blocks = _fitting(draw, lengths)
    for turn, ((size, decode), tokens) in enumerate(steps):
        if turn == len(steps) - 1:
            yield draw.call(draw.fit(60), "between replays", source=source)
            yield draw.other().call(3, "another op between replays", source=source)
        sequences = size if decode else max(len(queries) for queries, _ in lengths if max(queries) > 1 or size < 3) + 1
        fields: dict[str, Any] = {
            "mode": "replay",
            "bucket": hal.Bucket(size, sequences if decode else max(sequences, 2), width, decode),
        }
        label = f"in a graph of {size} tokens"
        if draw.batched:
            yield draw.batch(*lengths[turn], label, blocks=blocks, **fields)
        else:
            yield _every_other_skewed(draw, draw.call(tokens, label, source=source, **fields), turn)


@check(EVERY_OP, _capturable)
def graph_trace(draw: Draw) -> Calls:
    """Under capture nothing syncs, launches and scalars ignore the data, and no scalar follows the token count."""
    draw.steady = True
    source = draw.source(-draw.case.index)
    for first in _triples(draw):
        for decode in draw.case.extra["kinds"]:
            counts = [count for count in (first, first, first + 1, first + 2) if count <= draw.max_tokens] or [1, 1]
            real = [max(count - 1, 1) if turn == 1 else count for turn, count in enumerate(counts)]  # one has padding
            lengths = [draw.lengths(count, decode) for count in real]
            (width, blocks), other = _fitting(draw, lengths), draw.other()
            for turn, count in enumerate(counts):
                if not draw.batched:
                    yield _every_other_skewed(draw, other.call(count, source=source, mode="trace"), turn)
                    continue
                call = other.batch(*lengths[turn], blocks=blocks, mode="trace", pad=count - sum(lengths[turn][0]))
                assert call.sequences
                bucket = hal.Bucket(count, count if decode else 4 + first // 200, width, decode)
                yield replace(call, sequences=replace(call.sequences, pad_to=bucket, query_bound=first + 2))


def _triples(draw: Draw) -> list[int]:
    """For each path, the first of three token counts that all take it."""
    starts = [5, *(switch + 1 for switch in draw.switches), 2]
    clear = [start for start in starts if start > 1 and not {start, start + 1} & set(draw.switches)]
    paths = {sum(start > switch for switch in draw.switches): start for start in reversed(clear)}
    return sorted(paths.values())


def _every_other_skewed(draw: Draw, call: Call, turn: int) -> Call:
    if turn % 2 == 0:
        draw.suite.skew(call)
    return call

"""What every op must get right. A wish for a trait that an op lacks is passed over."""

import math
from dataclasses import replace
from itertools import accumulate
from typing import Any

from hal_conformance._checks.registry import EVERY_OP, Calls, Variants, check, each, unless_light, varied
from hal_conformance._draw import Draw
from hal_conformance._jobs import Call, View
from hal_conformance._scope import Scope
from hal_conformance._space import Space
from hal_conformance._suite import find_suite

_TOKENS = (5, 17, 3, 9, 33, 2, 13, 66, 8, 20)
_THOROUGH_SPECS = 64
# Around the usual tile sizes and undeclared switches.
_COUNTS = (*range(1, 10), 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 127, 128, 129, 255, 256, 257, 513, 1025, 4100)
TINY: dict[str, Any] = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "head_dim": 16,
    "heads_per_kv_head": 2,
    "value_dim": 8,
    "size": 16,
}


def _sweep(scope: Scope) -> Variants:
    """Options rotate against shapes, until both are used up."""
    options = scope.assorted(_THOROUGH_SPECS) if scope.is_thorough else scope.cover(1, scope.space)
    shapes = scope.suite.awkward[: scope.effort.shapes]
    for index in range(max(len(options), len(shapes) * (2 if scope.is_thorough else 1)) if options else 0):
        chosen, shape = options[index % len(options)], shapes[index % len(shapes)]
        spec = scope.space.solve(shape, chosen, salt=index) or scope.space.solve({}, chosen, salt=index)
        if spec is not None:
            yield str(index), spec, {}


@check(EVERY_OP, _sweep)
def values(draw: Draw) -> Calls:
    """Random inputs, over the claimed options and awkward shapes."""
    index = draw.case.index
    for turn, tokens in enumerate(draw.path_counts(_TOKENS[index % len(_TOKENS)])):
        yield draw.call(tokens, source=draw.source(index + turn))
    yield draw.call(3 if draw.batched and index % 2 else 1, decode=True)
    if draw.effort.tokens > 100:
        yield draw.call(_TOKENS[(index + 1) % len(_TOKENS)])


@check(EVERY_OP, unless_light(each("dtype", "quant", **TINY)))
def token_counts(draw: Draw) -> Calls:
    """Token counts around every usual tile size."""
    counts = [count for count in _COUNTS if count == draw.fit(count)]
    if draw.batched:  # the reference walks a sequence's tokens one by one
        most = 1025 if draw.case.index == 0 else 65
        counts = [count for count in counts if count <= most][draw.case.index % 2 :: 2]
    for turn, tokens in enumerate(counts):
        yield draw.call(tokens, decode=turn % 3 == 0 and tokens < 300)


@check(EVERY_OP, varied())
def strides(draw: Draw) -> Calls:
    """Inputs and weights that are slices, transposes, broadcasts or misaligned."""
    views: list[View] = ["mixed", "columns", "rows", "inner", "offset", "transposed"]
    layouts: list[View] = ["transposed", "inner", "rows", "columns", "offset"]
    draw.build.view = layouts[draw.case.index % len(layouts)]
    counts = draw.path_counts(5)
    for turn, view in enumerate(views[: 4 if draw.effort.tokens < 100 else None]):
        for tokens in counts if turn < 2 else counts[:1]:
            yield draw.call(tokens, view=view, source=draw.source(turn + draw.case.index))
    if draw.batched:
        yield draw.call(3, decode=True, view="mixed")
    call = draw.call(3, view="broadcast", source=draw.source(-1))
    yield replace(call, inputs={name: value[:1].expand(value.shape) for name, value in call.inputs.items()})
    if draw.case.index == 0 and any(weight.dim() > 1 for weight in draw.weights.values()):
        for layout in layouts[1:]:
            other = draw.other()
            other.build.view = layout
            yield other.call(2)


@check(EVERY_OP, varied())
def padding(draw: Draw) -> Calls:
    """Padding rows of NaN and infinity, padding sequences and empty calls change no real row."""
    if draw.batched:
        yield from _padded_batches(draw)
        return
    yield draw.call(0, "empty")
    for source in draw.sample.sources:
        for tokens in draw.path_counts(8):
            call = draw.call(tokens, "rows of NaN and infinity", source=source)
            call.ignored_rows = [row for row in (0, 3, 5, call.tokens - 1) if row < call.tokens and call.tokens > 1]
            for row, filler in zip(call.ignored_rows, (math.nan, math.inf, -math.inf, math.nan), strict=False):
                for value in call.inputs.values():
                    if value.is_floating_point():
                        value[row, : 1 if row == call.tokens - 1 else None] = filler
            yield call
    yield draw.call(4, "after the padding")


def _padded_batches(draw: Draw) -> Calls:
    yield draw.batch([], [], "empty")
    if draw.max_tokens < 8:
        yield draw.batch([], [], "nothing but padding", pad=1)
        return
    for tokens in draw.path_counts(8):
        yield draw.batch(*draw.lengths(max(tokens - 3, 1), False), pad=3)
    yield draw.batch(*draw.lengths(3, True), pad=2)
    yield draw.batch([], [], "nothing but padding", pad=2)
    yield draw.batch([0, 2, 0, 0, 1], [0, 19, 5, 0, 1], "sequences with no tokens")
    for decode in (False, True):
        call = draw.batch(*draw.lengths(4, decode), "an engine's own tensors")
        assert call.sequences
        used = {block for table in call.sequences.tables or () for block in table}
        call.sequences.spare_block = min(set(range(len(used) + 1)) - used)
        yield call


def _with_others(scope: Scope) -> Variants:
    """Beside each spec: a twin that differs in free fields, one that differs in options, and another op."""
    kernels = [k for k in scope.capabilities.kernels if k.native and k.op != scope.claims.op and not k.composed]
    strangers = [(Space(k, scope.capabilities.target).solve({}), k.name) for k in kernels if find_suite(k.op)]
    name, options = scope.claims.name, scope.each_value
    settings = [{field: pair[side] for field, pair in scope.suite.constants.items()} for side in (0, 1)]
    for index in range(min(len(options), 3 if scope.is_thorough else 1)):
        spec, twin = (scope.solve({**options[index], **free}) for free in settings)
        others = [(scope.solve({**options[index - 1], **scope.suite.awkward[1]}), name)]
        others += strangers[index::3] if scope.is_thorough else []
        if "dtype" in options[index]:
            others.append((scope.solve({**options[index - 1], "dtype": options[index]["dtype"]}), name))
        if spec is not None:
            yield str(index), spec, {"twin": twin, "others": [other for other in others if other[0] is not None]}


@check(EVERY_OP, _with_others)
def interleaved(draw: Draw) -> Calls:
    """Repeated calls, in the same memory and between other ops' calls, remember nothing."""
    draw.steady = True
    twin, others = draw.other(draw.case.extra["twin"]), [draw.other(*other) for other in draw.case.extra["others"]]
    first = draw.call(4)
    yield first
    if twin.spec.traits() == draw.spec.traits():
        yield replace(first, build=twin.build, label=f"other weights and constants on the same inputs, {first.label}")
    for other in others:
        yield other.call(4, f"another spec, {other.spec!r}")
    yield draw.call(draw.fit(40), "under inference mode", inference_mode=True)
    for label, reuses in (("", False), ("new data in the same memory", True)):
        if draw.batched:
            yield draw.batch(
                *draw.lengths(draw.fit(4), False),
                label,
                blocks=400 // min(draw.block_size or 25, 25),
                reuses_memory=reuses,
            )
        else:
            yield draw.call(4, label, reuses_memory=reuses)
    yield replace(first, label=f"the first call again, {first.label}")


def _invariant(scope: Scope) -> Variants:
    if scope.claims.batch_invariant:
        inner = 16 if scope.is_light else 72
        yield from varied(hidden_size=264, in_features=1032, size=1032, intermediate_size=inner)(scope)


@check(EVERY_OP, _invariant)
def batch_invariance(draw: Draw) -> Calls:
    """Where claimed, a row or a sequence gives the same bits alone as among others."""
    if draw.batched:
        long = draw.effort.keys * 3 // 4
        for queries in ([1, 1, 1, 1], [1, draw.fit(70) - 4, 2, 1]):
            keys = [query + past for query, past in zip(queries, (long, long // 3, 0, long // 2), strict=True)]
            whole = draw.batch(queries, keys) if draw.max_tokens > 4 else draw.call(1)
            yield whole
            yield from _each_sequence(whole)
        return
    for tokens in {draw.fit(7), draw.fit(300), *draw.path_counts(7)}:
        whole = draw.call(tokens)
        yield whole
        for first, count in ((tokens - 1, 1), (min(1, tokens - 1), 3), (0, tokens // 2 + 1)):
            inputs = {name: value[first : first + count] for name, value in whole.inputs.items()}
            yield Call(draw.build, f"rows from {first} of T={tokens}", inputs, same_bits_as=(whole, first))


def _each_sequence(whole: Call) -> Calls:
    batch = whole.sequences
    assert batch
    for index, first in enumerate(accumulate(batch.query_lens[:-1], initial=0)):
        rows, one = slice(first, first + batch.query_lens[index]), slice(index, index + 1)
        alone = replace(
            batch,
            query_lens=batch.query_lens[one],
            kv_lens=batch.kv_lens[one],
            tables=batch.tables and batch.tables[one],
            positions=None if batch.positions is None else batch.positions[..., rows],
            state_slots=batch.state_slots and batch.state_slots[one],
        )
        inputs = {name: value[rows] for name, value in whole.inputs.items()}
        yield replace(
            whole, label=f"sequence {index} alone", inputs=inputs, sequences=alone, same_bits_as=(whole, first)
        )


def _once(scope: Scope) -> Variants:
    if (spec := scope.solve({})) is not None:
        yield "", spec, {}


@check(EVERY_OP, _once)
def generated(draw: Draw) -> Calls:
    """Specs and calls that hypothesis draws from the claims, and shrinks on a failure."""
    example = draw.case.extra
    draw.rng.seed(example["seed"])
    draw.build.view = example["weights"]
    tokens, fields = draw.fit(example["tokens"]), {"view": example["inputs"]}
    if draw.batched:
        pad = min(example["padding"], draw.max_tokens - tokens)
        yield draw.batch(*draw.lengths(tokens, example["decode"]), pad=pad, **fields)
    else:
        yield draw.call(tokens, source=example["source"], **fields)


def _models(scope: Scope) -> Variants:
    for name, shape in scope.suite.models.items():
        for variant, spec in scope.combinations(["quant"], {**shape, "rope": "half", "qk_norm": "per_head"}, {}):
            yield ",".join(filter(None, (name, variant))), spec, {}


@check(EVERY_OP, _models, full=True)
def real_models(draw: Draw) -> Calls:
    """The widths of real models."""
    yield draw.call(1)
    yield draw.call(draw.fit(70))

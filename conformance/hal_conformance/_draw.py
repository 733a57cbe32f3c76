"""Seeded weights and calls for a case, from the op's own sample. Checks start from these and bend them."""

from __future__ import annotations

import copy
import math
import zlib
from typing import Any

import hal
from hal.core.random import Random
from hal.formats.format import MatrixPart
from hal.ops.registry import sample_of
from hal.ops.sample import BatchSample
from hal.testing import sample_weights
from hal_conformance._cases import Case
from hal_conformance._jobs import Build, Call, Sequences
from hal_conformance._suite import suite_of


class Draw(Random):
    form: int

    def __init__(self, case: Case, seed: int) -> None:
        super().__init__(zlib.crc32(f"{seed} {case.id}".encode()))
        assert self.generator
        self.generator.manual_seed(self.rng.getrandbits(32))
        self.case, self.effort, self.claims, self.form = case, case.effort, case.claims, case.index
        self.steady = False
        """Whether calls keep one form: the same optional inputs, in the same dtypes."""
        offered = [dtype for dtype in self.dtypes if str(dtype).removeprefix("torch.") in case.target.dtypes]
        self.dtypes = offered or self.dtypes
        self._use(case.spec, case.claims.name)

    def other(self, spec: Any = None, kernel: str | None = "") -> Draw:
        """Draws for a second op, with weights of its own; by default of the same spec and kernel."""
        other = copy.copy(self)
        other._use(spec or self.spec, self.claims.name if kernel == "" else kernel)
        return other

    def source(self, turn: int) -> str:
        """The op's alternative sets of inputs, in turn: 0 is the usual one, and -1 leaves it least to work out."""
        return self.sample.sources[turn % len(self.sample.sources)]

    def fit(self, tokens: int) -> int:
        """`tokens`, or as many as the effort and the spec allow."""
        return min(tokens, self.effort.tokens, self.max_tokens)

    def path_counts(self, tokens: int) -> list[int]:
        """`tokens`, and a count on each other path that the kernel declares."""
        switches = self.switches
        counts = [self.fit(tokens), *switches[:1], *(switch + 1 for switch in switches)]
        paths = {sum(count > switch for switch in switches): count for count in reversed(counts)}
        return sorted(paths.values())

    def call(self, tokens: int, label: str = "", *, decode: bool = False, source: str = "", **fields: Any) -> Call:
        """A random call."""
        tokens = min(tokens, self.max_tokens)
        if self.batched:
            return self.batch(*self.lengths(tokens, decode), label, **fields)
        self._next_form()
        return Call(self.build, _label(label, f"T={tokens}"), self.suite.inputs(self, tokens, source), **fields)

    def calls(self, tokens: int, label: str = "", **fields: Any) -> list[Call]:
        """A random call on each of the kernel's paths."""
        calls = [self.call(count, label, **fields) for count in self.path_counts(tokens)]
        if self.batched:
            calls.append(self.call(min(tokens, 4), label, decode=True, **fields))
        return calls

    def lengths(self, tokens: int, decode: bool) -> tuple[list[int], list[int]]:
        """Query and KV lengths: fresh prompts, continued ones and single tokens, some ending on a block's edge."""
        queries = [1] * tokens
        if not decode and tokens > 1:
            cuts = sorted(self.rng.sample(range(1, tokens), min(tokens - 2, 1 + tokens // 200)))
            queries = [end - start for start, end in zip([0, *cuts], [*cuts, tokens], strict=True)]
            if tokens > 4 and queries[-1] > 1:
                queries[-1] -= 1
                queries.insert(self.rng.randrange(len(queries) + 1), 1)
        size, longest = self.block_size or 16, min(self.effort.keys // 3, 90, 2000 // max(len(queries), 1))
        keys, turn = [], self.rng.randrange(4)
        for i, query in enumerate(queries):
            edge = -query % size if size <= 2 * longest else 1
            keys.append(query + (self.rng.randint(1, longest + 1), 0, edge, edge + 1)[(i + turn) % 4])
        return queries, keys

    def batch(
        self, queries: list[int], keys: list[int], label: str = "", *, pad: int = 0, blocks: int = 0, **fields: Any
    ) -> Call:
        """A call on these sequences, with `pad` rows of NaN after them, over at least `blocks` blocks or slots."""
        sequences, real = Sequences(queries, keys, self.block_size), sum(queries)
        self._next_form()
        pools = self.suite.pools(self, sequences, blocks)
        sequences.positions = self.sample.positions(real)
        inputs = self.sample.fitted(self.suite.inputs(self, real + pad, ""), sequences)
        if pad:
            decode = set(queries) == {1}
            width = max(map(len, sequences.tables or [[]]), default=0) + 1
            sequences.pad_to = hal.Bucket(real + pad, len(queries) + (pad if decode else 2), width, decode)
            for name in inputs.keys() - self.sample.stored:
                inputs[name][real:] = math.nan if inputs[name].is_floating_point() else -1
        shape = f"query_lens={_brief(queries)}, kv_lens={_brief(keys)}" + (f", {pad} padding rows" if pad else "")
        ignored = list(range(real, real + pad))
        return Call(self.build, _label(label, shape), inputs, sequences, pools, ignored, **fields)

    def fitted(self, queries: list[int], keys: list[int], label: str = "", **fields: Any) -> Call:
        """These sequences, or as many of their last tokens as max_tokens allows."""
        room, kept = self.max_tokens, []
        for query in queries:
            kept.append(min(query, room))
            room -= kept[-1]
        return self.batch(kept, keys, label, **fields)

    def _next_form(self) -> None:
        if not self.steady:
            self.form += 1

    def _use(self, spec: Any, kernel: str | None) -> None:
        self.spec, self.suite = spec, suite_of(spec.op)
        self.sample: Any = sample_of(spec, self)
        self.dtype, self.batched = self.sample.dtype, isinstance(self.sample, BatchSample)
        self.block_size = getattr(self.sample, "block_size", None)
        self.max_tokens = spec.max_tokens or 2**31
        self.switches = sorted(switch for switch in self.claims.switches if switch < min(self.max_tokens, 1 << 15))
        self.weights = sample_weights(spec, seed=self.rng.getrandbits(32))
        for name, weight in spec.tensors().items():
            if isinstance(weight, MatrixPart) and weight.role == "scale" and weight.dtype is None:
                if weight.kind == "matrix":  # a kernel gets it in whatever dtype the checkpoint has
                    self.weights[name] = self.weights[name].to(self.rng.choice(self.dtypes))
                elif weight.format.code == "int8":  # some SDKs take these only in bfloat16
                    self.weights[name] = self.weights[name].bfloat16().float()
        self.suite.adjust_weights(self)
        self.build = Build(spec, kernel, self.weights)


def _label(label: str, shape: str) -> str:
    return f"{label}, {shape}" if label else shape


def _brief(lengths: list[int]) -> str:
    return str(lengths) if len(lengths) <= 8 else f"{str(lengths[:6])[:-1]}, and {len(lengths) - 6} more]"

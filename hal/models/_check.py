"""Will this model run here?"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, product
from typing import Any

import torch

from hal.core.capabilities import Capabilities, Support
from hal.core.errors import InvalidInput
from hal.core.spec import Spec
from hal.core.types import dtype_name
from hal.formats.quant import QuantSpec
from hal.models._config import Config
from hal.models._memory import cache_bytes_per_token, weight_bytes
from hal.models._parse import ModelSource, UnknownFamily, load_config
from hal.models._quant_choice import ACTIVATIONS
from hal.models._report import CheckReport, Memory, OpCheck
from hal.models._shard import Shard
from hal.models._specs import ModelSpecs, Options, derive, parse_options
from hal.runtime.backend import Backend
from hal.runtime.discovery import get_backend

_Ops = dict[tuple[str, Spec[Any]], list[int]]  # by role and spec, the layers that have it
_MOST_HINTS = 3
_MOST_LAYERS_TRIED = 20_000  # bounds the search for hints, whatever the config


def check(
    model: ModelSource,
    backend: Backend | Capabilities | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    state_dtype: torch.dtype | str | None = None,
    quant: QuantSpec | str | None = None,
    head_quant: QuantSpec | str | None = None,
    cache_dtype: str | None = None,
    tp_size: int = 1,
    ep_size: int = 1,
    block_size: int | None = None,
    max_tokens: int | None = None,
    max_position: int | None = None,
    graph: bool = False,
    strict: bool = False,
) -> CheckReport:
    """Which kernel would run each op of a model, and why no better one. It reads no weights and launches nothing.

    `backend` is a backend, by default this machine's, or capabilities from `read_capabilities` or
    `hal.known_capabilities`. With `graph`, only capture-safe kernels count; with `strict`, only native ones.
    """
    sizes = {"block_size": block_size, "max_tokens": max_tokens, "max_position": max_position}
    grid = {"tp_size": tp_size, "ep_size": ep_size}
    formats = {"dtype": dtype, "state_dtype": state_dtype, "quant": quant, "head_quant": head_quant}
    options = parse_options(shard=grid, capture=graph, cache_dtype=cache_dtype, **formats, **sizes)
    if not isinstance(backend, Backend | Capabilities | None):
        raise InvalidInput(f"backend is {type(backend).__name__}; expected a hal.Backend or hal.Capabilities")
    specs, memory, ops = None, None, []
    not_covered: tuple[str, ...]
    try:
        config = load_config(model)
    except UnknownFamily as unknown:
        family, not_covered, notes = unknown.family[:60], unknown.gaps, []
    else:
        specs, found = _distinct_ops(config, options)
        family, not_covered, notes = specs.family, specs.not_covered, list(specs.notes)
        memory = None if not_covered else _memory(derive(config, options), specs)

    backend = backend or get_backend()
    capabilities = backend.capabilities if isinstance(backend, Backend) else backend
    if specs is not None:
        supports = {key: backend.supports(key[1]) for key in found}
        hints = _hints(
            config, options.model_copy(update={"dtype": specs.dtype}), backend, capabilities, found, supports
        )
        for (role, spec), support in supports.items():
            ops.append(
                OpCheck(
                    role=role,
                    layers=tuple(found[role, spec]),
                    spec=spec.model_dump(mode="json"),
                    support=support,
                    ok=bool(support) and (support.native or not strict),
                    hints=hints.get((role, spec), ()),
                )
            )
    if not isinstance(backend, Backend):
        notes.append("answered from declared capabilities: no device was asked")
    if graph and any(op.support.graph == "decode" for op in ops):
        notes.append("only decode steps can be captured; the others run eagerly")
    if graph and ep_size > 1 and max_tokens is None:
        notes.append("the all-to-all exchange can be captured only with max_tokens; the replicated one needs none")
    return CheckReport(
        ok=not not_covered and all(op.ok for op in ops),
        family=family,
        backend=capabilities.backend,
        target=capabilities.target,
        live=isinstance(backend, Backend),
        options={
            "dtype": specs and dtype_name(specs.dtype),
            "state_dtype": options.state_dtype and dtype_name(options.state_dtype),
            "quant": ACTIVATIONS if options.quantize_activations else options.quant and options.quant.name,
            "head_quant": options.head_quant and options.head_quant.name,
            "cache_dtype": options.cache_dtype,
            **grid,
            **sizes,
            "graph": graph,
            "strict": strict,
        },
        ops=tuple(ops),
        not_covered=not_covered,
        notes=tuple(notes),
        memory=memory,
    )


def _memory(first_rank: ModelSpecs, last_rank: ModelSpecs) -> Memory:
    return Memory(
        weight_bytes=weight_bytes(first_rank),
        least_weight_bytes=weight_bytes(last_rank),
        cache_bytes_per_token=cache_bytes_per_token(first_rank),
    )


def _distinct_ops(config: Config, options: Options) -> tuple[ModelSpecs, _Ops]:
    """The last rank's specs, and the ops of all ranks. A share is one of two sizes, or ends in a short block."""
    tp_size, ep_size = options.shard.tp_size, options.shard.ep_size
    found: dict[tuple[str, Spec[Any]], set[int]] = {}
    for tp_rank, ep_rank in sorted(set(product((0, max(tp_size - 2, 0), tp_size - 1), (0, ep_size - 1)))):
        shard = Shard(tp_size=tp_size, ep_size=ep_size, tp_rank=tp_rank, ep_rank=ep_rank)
        specs = derive(config, options.model_copy(update={"shard": shard}))
        for index, layer in enumerate(specs.layers):
            for key in layer.items():
                found.setdefault(key, set()).add(index)
    return specs, {key: sorted(layers) for key, layers in found.items()} | {key: [] for key in specs.final.items()}


def _grade(support: Support) -> float:
    """-1 if it cannot run, and otherwise its native share."""
    if not support:
        return -1
    return sum(map(_grade, support.parts.values())) / len(support.parts) if support.parts else float(support.native)


def _hints(
    config: Config,
    options: Options,
    backend: Backend | Capabilities,
    capabilities: Capabilities,
    found: _Ops,
    supports: dict[tuple[str, Spec[Any]], Support],
) -> dict[tuple[str, Spec[Any]], tuple[str, ...]]:
    """Ask again with other options, fewest changes first, so that a hint is never a guess."""
    best = {key: _grade(support) for key, support in supports.items() if not support.native}
    hints: dict[tuple[str, Spec[Any]], list[dict[str, Any]]] = {key: [] for key in best}
    known = {spec: _grade(support) for (_, spec), support in supports.items()}
    reasons = " ".join(reason for key in best for reason in supports[key].reasons)
    budget = _MOST_LAYERS_TRIED // (config.num_hidden_layers * (4 if config.quantization_config else 1))
    for changes, _ in zip(_changes(options, capabilities, reasons), range(budget), strict=False):
        with suppress(InvalidInput):
            changed = _distinct_ops(config, parse_options(**dict(options) | changes))[1]
            for key, tried in hints.items():
                places = set(found[key])
                same = [spec for (role, spec), at in changed.items() if role == key[0] and (places & set(at) or not at)]
                known |= {spec: _grade(backend.supports(spec)) for spec in same if spec not in known}
                grade = min((known[spec] for spec in same), default=-1)
                if grade > best[key]:
                    best[key], tried[:] = grade, [changes]
                elif tried and grade == best[key] and len(changes) == len(tried[0]):
                    tried.append(changes)
    return {
        key: tuple(f"{_as_flags(changes)} {_gain(best[key])}" for changes in tried[:_MOST_HINTS])
        for key, tried in hints.items()
    }


def _changes(options: Options, capabilities: Capabilities, reasons: str) -> Iterator[dict[str, Any]]:
    """Other values of the options that the reasons name: one at a time, then in pairs and in threes."""

    def offered(trait: str, *usual: int) -> list[Any]:
        limits = [claims.limits[trait] for claims in capabilities.kernels if trait in claims.limits]
        values = [v for limit in limits for v in (*(limit.one_of or ()), limit.maximum, limit.multiple_of)]
        return list(dict.fromkeys(value for value in (*values, *usual) if type(value) is int))[:6]

    candidates: dict[str, list[Any]] = {
        "dtype": [name for name in ("bfloat16", "float16", "float32") if name != dtype_name(options.dtype)],
        "state_dtype": ["float32", "bfloat16", "float16"],
        "block_size": offered("block_size", 16, 128),
        "max_tokens": offered("max_tokens", 512),
        "max_position": offered("max_position"),
        "quant": [None, "w8a8", "w8a16"],
        "cache_dtype": [None, "fp8", "int8"],
        "capture": [False],
    }
    named = [name for name in candidates if f"{name} is " in reasons]
    for count in (1, 2, 3):
        for names in combinations(named, count):
            for values in product(*(candidates[name] for name in names)):
                yield dict(zip(names, values, strict=True))


def _as_flags(changes: dict[str, Any]) -> str:
    flags = {f"--{'graph' if name == 'capture' else name.replace('_', '-')}": value for name, value in changes.items()}
    return " with ".join(f"{flag} {value}" if value else f"no {flag}" for flag, value in flags.items())


def _gain(grade: float) -> str:
    return "makes it native" if grade == 1 else "makes more of it native" if grade > 0 else "lets the fallback run it"

"""One rank of test_parallel.py. It prints, as JSON, how each case came out."""

import itertools
import json
import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import hal
from hal.portable import ComposedMoE
from hal.testing import sample_weights
from hal.vendor import Plugin, Reduced, Target, all_options

RANK, WORLD = int(sys.argv[1]), int(sys.argv[2])
# 7 experts and sizes 23 and 11 divide evenly by neither 2 nor 4.
EXPERTS = hal.ExpertsSpec(7, 2, 16, 23, "float32", has_bias=True)
FLOAT = hal.MoESpec(hal.RouterSpec(7, 2), EXPERTS, shared=hal.SharedExpertSpec(11, has_gate=True))
SPECS = {"float": FLOAT, **{quant: FLOAT.replace(experts=EXPERTS.replace(quant=quant)) for quant in ("w8a16", "w8a8")}}


class ReducesSmallCalls(ComposedMoE):
    def __call__(self, x, *rest):
        out = super().__call__(x, *rest)
        if len(x) > 4:
            return out
        for group in self.groups.values():
            dist.all_reduce(out, group=group)
        return Reduced(out)


class Acme(Plugin):
    def kernels(self, target):
        return [ReducesSmallCalls.declare("fused", all_options(hal.MoESpec), proven=True)]


def grid(tp):
    """This rank's groups, with ranks laid out as [ep, tp]."""
    table = torch.arange(WORLD).view(-1, tp)
    groups = [[dist.new_group(ranks) for ranks in rows.tolist()] for rows in (table, table.T)]
    return {"tp_group": groups[0][RANK // tp], "ep_group": groups[1][RANK % tp]}


def shard(spec, groups):
    weights = sample_weights(spec)
    tp, ep = groups["tp_group"], groups["ep_group"]
    sizes = {}
    for prefix, size in (("", 23), ("shared_", 11)):
        own = torch.arange(size).tensor_split(tp.size())[tp.rank()]
        sizes[prefix], rows = len(own), torch.cat([own, own + size])
        for name, axis, index in (("w13", -2, rows), ("w13_scale", -1, rows), ("b13", -1, rows), ("w2", -1, own)):
            if prefix + name in weights:
                weights[prefix + name] = weights[prefix + name].index_select(axis, index)
    if ep.size() > 1:
        held = torch.arange(7)[ep.rank() :: ep.size()]
        weights |= {name: value[held] for name, value in weights.items() if name.startswith(("w", "b"))}
        weights["expert_map"] = torch.full((7,), -1).index_put((held,), torch.arange(len(held)))
    shared = hal.SharedExpertSpec(sizes["shared_"], has_gate=True)
    return spec.replace(experts=spec.experts.replace(intermediate_size=sizes[""]), shared=shared), weights | groups


def tokens(count, seed):
    return torch.randn(count, 16, generator=torch.Generator().manual_seed(seed))


def error(got, expected):
    assert got.shape == expected.shape
    return float((got - expected).norm() / expected.norm()) if len(got) else 0.0


def compare(backend, name, groups, capture):
    whole = hal.get_backend("reference").build(SPECS[name], **sample_weights(SPECS[name]))
    spec, arguments = shard(SPECS[name], groups)
    op = backend.build(spec.replace(capture=capture, max_tokens=9), **arguments)
    place, errors = groups["ep_group"].rank(), {}
    for exchange, counts in [("replicated", [9] * 4), ("replicated", [1] * 4), ("all_to_all", [0, 9, 3, 1])]:
        x = tokens(counts[place] if groups["ep_group"].size() > 1 else counts[1], place * (exchange == "all_to_all"))
        one_rank = (torch.ones(len(x), 2), torch.tensor([[4, -1]]).expand(len(x), 2))
        errors[f"{exchange} {counts}"] = error(op(x, exchange=exchange), whole(x))
        errors[f"{exchange} {counts} to one rank"] = error(
            op(x, routing=one_rank, exchange=exchange), whole(x, routing=one_rank)
        )
    for exchange in ("replicated", "all_to_all") if capture else ():
        runner = hal.GraphRunner(backend, lambda x, exchange=exchange: op(x, exchange=exchange), [2, 8])
        if exchange == "all_to_all" and groups["ep_group"].size() > 1:
            with pytest.raises(hal.CaptureError, match="prepare"):
                runner(tokens(1, 0))
            runner.prepare(tokens(1, 0))
        for count in (5, 9, 2):
            own = place * (exchange == "all_to_all")  # so some ranks replay while others run eagerly
            x = tokens(max(count - 2 * own, 0), count + own)
            errors[f"{exchange} replay {count}"] = error(runner(x), whole(x))
    return errors


def refusal(spec, arguments):
    try:
        hal.get_backend("cpu").build(spec, **arguments)
    except hal.InvalidInput as problem:
        return str(problem)


def after_a_refusal(backend, groups, from_graph):
    """Rank 0 is given one bad input and carries on. What each of three steps raises."""
    group = dist.new_group(timeout=timedelta(seconds=20))
    spec, arguments = shard(FLOAT.replace(capture=True), groups | {"ep_group": group})
    op = backend.build(spec, **arguments)
    step, raised = hal.GraphRunner(backend, lambda x: op(x), [4]) if from_graph else op, []
    step(tokens(3, 0))
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
    for index in range(3):
        with pytest.raises(hal.HalError) as caught:
            step(None if RANK == index == 0 else tokens(3, index))
        raised.append(caught.typename)
    dist.barrier()
    return raised


def main():
    dist.init_process_group("gloo", f"file://{sys.argv[3]}", timedelta(seconds=120), WORLD, RANK)
    cpu, errors, last = hal.get_backend("cpu"), {}, RANK == WORLD - 1
    acme = hal.Backend("acme", Acme(), Target(device="cpu", chip="A1")).with_kernel("fused")
    grids = {tp: grid(tp) for tp in sorted({1, WORLD, 2})}
    for (tp, groups), name, capture in itertools.product(grids.items(), SPECS, (False, True)):
        found = compare(cpu, name, groups, capture)
        if name == "float" and not capture:
            found |= {f"own all-reduce {case}": value for case, value in compare(acme, name, groups, False).items()}
        errors |= {f"{name} tp={tp} capture={capture} {case}": value for case, value in found.items()}

    def plain_collective(x):
        dist.all_reduce(total := x * (RANK + 1))
        return total + 0

    x = tokens(3, 0)
    errors["float taped collective"] = error(hal.GraphRunner(cpu, plain_collective, [4])(x), x * sum(range(WORLD + 1)))

    spec, arguments = shard(FLOAT, grids[WORLD // 2])
    report = {
        "errors": errors,
        "spec": refusal(spec.replace(router=spec.router.replace(scale=2.0 if last else 1.0)), arguments),
        "weights": refusal(spec, arguments | ({"w2": None} if last else {})),
        "map": refusal(spec, arguments | {"expert_map": torch.tensor([0] + [-1] * 6)}),
    }

    report["out of step"] = [after_a_refusal(cpu, grids[1], from_graph) for from_graph in (False, True)]

    group = dist.new_group(timeout=timedelta(seconds=20))
    spec, arguments = shard(FLOAT, grids[1] | {"ep_group": group})
    op = cpu.build(spec, **arguments)
    dist.barrier()
    if not last:
        try:
            op(x, exchange="all_to_all" if WORLD == 4 else "replicated")
        except hal.CollectiveError as problem:
            report["death"] = str(problem)
    print(json.dumps(report), flush=True)
    os._exit(0)


main()

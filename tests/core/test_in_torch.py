"""Ops among torch's own tools: modules and the profiler."""

import copy

import pytest
import torch
from torch import nn

import hal
from hal.testing import sample_weights

MOE = hal.MoESpec(hal.RouterSpec(4, 2), hal.ExpertsSpec(4, 2, 8, 6, "float32", has_bias=True), shared=3, capture=True)
MLP = hal.MLPSpec(8, 6, "float32", quant="w8a16", capture=True)
X = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))


def model(backend, seed):
    return nn.Sequential(*(hal.OpModule(backend.build(spec, **sample_weights(spec, seed=seed))) for spec in (MOE, MLP)))


def test_a_state_dict_carries_the_weights_to_another_model(backend):
    source, target = model(backend, 0), model(backend, 1)
    twin, before, saved = copy.deepcopy(target), target(X), copy.deepcopy(source.state_dict())
    assert set(saved) == {f"{i}.{name}" for i, spec in enumerate((MOE, MLP)) for name in spec.tensors()}
    for tensor in target.state_dict().values():
        tensor.zero_()
    target.load_state_dict({name: t.double() if name == "0.w2" else t for name, t in saved.items()})
    saved["0.w13"].zero_()
    assert torch.equal(target(X), source(X)) and torch.equal(twin(X), before) and not torch.equal(before, source(X))


def test_a_bad_state_dict_is_named_and_changes_nothing(backend):
    module = model(backend, 0)[1]
    before, good = module(X), module.state_dict()
    with pytest.raises(RuntimeError, match=r"w2 has shape \[6, 8\]"):
        module.load_state_dict(good | {"w2": good["w2"].T, "w13": -good["w13"]})
    found = module.load_state_dict({"w2": good["w2"], "other": X}, strict=False)
    assert (found.missing_keys, found.unexpected_keys) == (["w13", "w13_scale", "w2_scale"], ["other"])
    assert torch.equal(module(X), before)


def test_conversions_that_change_nothing_work_and_others_are_refused(backend):
    layers = model(backend, 0)
    assert layers.to("cpu", torch.float32).eval() is layers
    for convert in (layers.half, lambda: layers.to("meta")):
        with pytest.raises(hal.Unsupported, match="cannot be converted"):
            convert()


def test_a_graph_never_replays_the_weights_of_before_a_load(backend):
    layers, other = model(backend, 0), model(backend, 1)
    runner = hal.GraphRunner(backend, layers, [4])
    runner(X)
    layers.load_state_dict(other.state_dict())
    with pytest.raises(hal.CaptureError, match="loaded other weights"):
        runner(X)
    runner.close()
    torch.testing.assert_close(runner(X), other(X))


@pytest.mark.slow
def test_modules_compile():
    layers = model(hal.get_backend("cpu"), 0)
    assert torch.equal(torch.compile(layers, backend="eager", fullgraph=True)(X), layers(X))


def test_ops_and_their_parts_show_in_the_profiler():
    op = hal.get_backend("cpu").build(MLP, **sample_weights(MLP))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        op(X)
    ours = [event for event in profile.events() if event.name.startswith("hal::")]
    assert [event.name for event in ours] == ["hal::mlp", "hal::experts"] and ours[1].cpu_parent is ours[0]

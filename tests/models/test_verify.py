"""`hal verify`, `hal conform --model` and `--replay`, as a vendor with a wrong answer meets them."""

import json
import re
import shlex

import pytest
import torch

pytest.importorskip("transformers")
from safetensors.torch import load_file, save_file

from hal.models import load
from hal.models.testing import SIZES, random_checkpoint
from hal_conformance._verify import verify

pytestmark = pytest.mark.slow
TOKENS = ["--tokens", ",".join(str(n * 37 % 96) for n in range(19))]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
NOT_COMPARED = "Not compared, since its routing is near a tie: "
# The cpu backend, with a fault in the one MoE layer whose router starts with the given weight.
PLUGIN = """
from dataclasses import replace

from hal_backends.cpu import CpuPlugin, _moe

settings = {}

class MoE(_moe.MoE):
    def __call__(self, x, *others):
        out = super().__call__(x, *others)
        if float(self.tensors["router_weight"][0, 0]) == settings["layer"] and len(x) == 1:
            if settings.get("raises"):
                raise RuntimeError("illegal address")
            out[:, -8:] *= 0.5
        return out

class Faulty(CpuPlugin):
    priority = None

    def emulate(self, **options):
        settings.update(options)
        return self.probe(None)

    def kernels(self, target):
        return [replace(offer, kernel=MoE) if offer.kernel is _moe.MoE else offer for offer in super().kernels(target)]
"""


def factor_in(report):
    return float(re.search(r"about (\S+) times", report)[1])


@pytest.fixture
def faulty(tmp_path, monkeypatch, cpu):
    """The arguments that choose a backend with a fault in one layer of a model."""
    (tmp_path / "faulty.py").write_text(PLUGIN)
    (tmp_path / "faulty-0.dist-info").mkdir()
    (tmp_path / "faulty-0.dist-info" / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 0\n")
    (tmp_path / "faulty-0.dist-info" / "entry_points.txt").write_text("[hal.backends]\nfaulty = faulty:Faulty\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("stevedore.extension.ExtensionManager.ENTRY_POINT_CACHE", {})
    monkeypatch.chdir(tmp_path)

    def in_layer(model, layer):
        first = float(load(model, cpu).layers[layer].feed_forward.moe.weights()["router_weight"][0, 0])
        return ["--backend", "faulty", "--emulate", "--option", f"layer={first!r}"]

    return in_layer


@pytest.mark.parametrize(
    "model", ["tiny", pytest.param(GRANITE, marks=pytest.mark.extended)], ids=["tiny", "real-granite"]
)
def test_a_fault_in_one_layer_is_named_saved_and_replayed(run, faulty, hybrid, model):
    model = hybrid[0] if model == "tiny" else model
    status, out, _ = run("verify", model, *TOKENS, *faulty(model, 1))
    # On real weights, the processor's rounding decides whether the first decode step is near a routing tie.
    call = 3 if model == GRANITE and f"{NOT_COMPARED}layers[1].feed_forward.moe, call 2" in out else 2
    assert status == 1 and f"FAILED layers[1].feed_forward.moe, call {call}: moe kernel native" in out
    assert factor_in(out) == pytest.approx(0.5, abs=0.01)

    status, replayed, _ = run(*shlex.split(out.rpartition("To run it again: hal ")[2]))
    assert status == 1 and f"layers[1].feed_forward.moe, call {call}" in replayed
    assert factor_in(replayed) == pytest.approx(0.5, abs=0.01)
    assert run("conform", "--backend", "cpu", "--replay", "wrong-call.pt")[0] == 0


def test_a_call_at_a_routing_tie_is_not_counted_as_right(run, tmp_path):
    random_checkpoint("qwen3_moe", tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.layers.1.mlp.gate.weight"].zero_()
    save_file(weights, tmp_path / "model.safetensors")
    status, out, _ = run("verify", tmp_path, *TOKENS, "--backend", "cpu", "--dtype", "float32")
    assert status == 0
    assert re.findall(f"{NOT_COMPARED}(.*)", out) == [f"layers[1].feed_forward.moe, call {n}" for n in (1, 2, 3)]
    assert re.search(r"moe +native +3 ", out)


def test_an_op_that_raises_is_named(run, faulty, hybrid):
    status, out, _ = run("verify", hybrid[0], *TOKENS, *faulty(hybrid[0], 0), "--option", "raises=true")
    assert status == 1 and "layers[0].feed_forward.moe, call 2" in out and "RuntimeError: illegal address" in out


@pytest.mark.parametrize(
    "family",
    [pytest.param(family, marks=() if family == "deepseek_v4" else pytest.mark.extended) for family in SIZES],
)
def test_every_op_of_a_right_backend_is_judged_and_passes(cpu, tmp_path, monkeypatch, family):
    random_checkpoint(family, tmp_path)
    built, build = [], type(cpu).build

    def noting(backend, spec, **tensors):
        op = build(backend, spec, **tensors)
        built.extend([op] if backend is cpu else [])  # the parts of a composed op are built on a copy
        return op

    monkeypatch.setattr(type(cpu), "build", noting)
    found = verify(load(tmp_path, cpu, dtype="bfloat16"), [n * 37 % 96 for n in range(19)], 1)
    assert found.failure is None, (found.failure.place, found.failure.problems)
    assert {op for op, _ in found.errors} == {op.spec.op for op in built}
    assert all(".moe, call" in label for label in found.uncompared)
    assert sum(map(len, found.errors.values())) >= 2 * len(built)


def test_a_models_own_specs_are_tested(run, hybrid):
    status, out, _ = run("conform", "--backend", "cpu", "--model", hybrid[0], "--json")
    results = json.loads(out)["results"]
    assert status == 0 and {result["op"] for result in results} >= {"deltanet", "attention", "qkv", "moe", "linear"}
    head = next(result for result in results if result["id"] == "linear/native/model/head")
    assert head["spec"]["out_features"] == hybrid[1].config.vocab_size and "--model" in head["reproduce"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "damaged or of another kind"),
        (b'{"format_version": 1}', "damaged or of another kind"),
        ({"weight": torch.ones(2)}, "has no format_version"),
        ({"format_version": 2}, "upgrade hal"),
        ({"format_version": 1, "op": "norm"}, "spec is missing"),
        (None, "cannot be read"),
    ],
)
def test_a_file_that_is_no_saved_call_is_named(run, tmp_path, content, words):
    path = tmp_path / "call.pt"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content:
        torch.save(content, path)
    status, _, errors = run("conform", "--backend", "cpu", "--replay", path)
    assert status == 2 and words in errors and "call.pt" in errors

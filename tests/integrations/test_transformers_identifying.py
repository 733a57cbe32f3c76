"""Modules are judged by what they compute, and what stays is named."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

pytest.importorskip("transformers")

from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.mixtral import modeling_mixtral

import hal
from hal.integrations.transformers import accelerate

pytestmark = pytest.mark.filterwarnings("ignore::hal.FallbackWarning")

IDS = torch.randint(1, 61, (2, 9), generator=torch.Generator().manual_seed(0))


def module_of(forward, name="RMSNorm"):
    module = type(name, (nn.Module,), {"forward": forward})()
    module.weight = nn.Parameter(torch.linspace(0.5, 2, 8))
    return module.eval()


def rms(x, eps=1e-5):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


@pytest.mark.parametrize(
    ("forward", "moves"),
    [
        (lambda self, x: rms(x, 0.03) * self.weight, True),
        (lambda self, x: rms(x, 0.0) * (1 + self.weight), True),
        (lambda self, x: F.rms_norm(x, (8,), self.weight, 1e-12), True),
        (lambda self, x, z: rms(x) * self.weight * F.silu(z), True),
        (lambda self, x, z=None: rms(x) * self.weight * F.silu(z), True),
        (lambda self, x, residual=0: rms(x + residual) * self.weight, False),
        (lambda self, x, z: rms(x * F.silu(z)) * self.weight, True),
        (lambda self, x, z=None: rms(x if z is None else x * F.silu(z)) * self.weight, True),
        (lambda self, x, z: rms(x) * self.weight * z.tanh(), False),
        (lambda self, x, z: rms(x) * self.weight * z.sigmoid(), True),
        (lambda self, x: F.layer_norm(x, (8,), self.weight), False),
        (lambda self, x: rms(x.unflatten(-1, (2, 4))).flatten(-2) * self.weight, True),
        (lambda self, x: rms(x.unflatten(-1, (4, 2)).mT).mT.flatten(-2) * self.weight, False),
        (lambda self, x: x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-3) * self.weight, False),
        (lambda self, x: rms(x) * self.weight.exp(), False),
        (lambda self, x: x * self.weight, False),
    ],
)
@torch.no_grad()
def test_norms(forward, moves):
    module = module_of(forward, "Anything" if moves else "RMSNorm")
    inputs = (0.1 * torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0)))[
        : forward.__code__.co_argcount - 1
    ]
    expected = module(*inputs)
    report = accelerate(module)
    assert bool(report.moved) == moves
    assert moves or "RMSNorm" in report.kept[""].reasons[0]
    torch.testing.assert_close(module(*inputs), expected)


@torch.no_grad()
def test_a_float32_norm_keeps_its_result_dtype():
    for forward in (lambda self, x: rms(x) * self.weight, lambda self, x: (rms(x) * self.weight).to(x.dtype)):
        module, x = module_of(forward), torch.ones(2, 8, dtype=torch.bfloat16)
        expected = module(x)
        accelerate(module)
        torch.testing.assert_close(module(x), expected)


@pytest.mark.parametrize(
    ("gate", "expected"),
    [
        (lambda g, u: F.gelu(g) * u, {"kind": "gelu"}),
        (lambda g, u: F.gelu(g, approximate="tanh") * u, {"kind": "gelu_tanh"}),
        (lambda g, u: F.relu(g).square() * u, {"kind": "relu2"}),
        (lambda g, u: F.silu(g.clamp(max=30.5)) * u.clamp(-30.5, 30.5), {"kind": "silu", "limit": 30.5}),
        (lambda g, u: g * (1.3 * g).sigmoid() * (u + 1), {"kind": "gpt_oss", "alpha": 1.3}),
        (lambda g, u: F.silu(g).clamp(max=7) * u.clamp(-7, 7), None),
        (lambda g, u: F.silu(g.clamp(max=30)) * u, None),
        (lambda g, u: F.silu(g.clamp(-7, 7)) * u.clamp(-7, 7), None),
        (lambda g, u: F.silu(u) * g, None),
        (lambda g, u: F.relu(g) * u, None),
    ],
)
@torch.no_grad()
def test_gates(tiny_config, randomize, monkeypatch, gate, expected):
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts

    class Experts(DeepseekV4Experts):
        def _apply_gate(self, gate_up):
            return gate(*gate_up.chunk(2, -1))

    module = randomize(Experts(tiny_config("deepseek_v4", experts_implementation="eager")))
    generator = torch.Generator().manual_seed(0)
    inputs = 20 * torch.randn(6, 32, generator=generator), IDS.view(-1, 3) % 4, torch.rand(6, 3, generator=generator)
    before, specs, build = module(*inputs), [], hal.Backend.build
    monkeypatch.setattr(hal.Backend, "build", lambda self, spec, **w: specs.append(spec) or build(self, spec, **w))
    report = accelerate(module)
    if expected:
        assert specs[0].activation == hal.ActivationSpec(**expected)
    else:
        assert "activation" in report.kept[""].reasons[0]
    after = module(inputs[0], top_k_weights=inputs[2], top_k_index=inputs[1])
    assert (after - before).norm() <= 1e-5 * before.norm()


def test_experts_with_a_forward_of_their_own_stay(tiny_config, randomize):
    class Doubled(modeling_mixtral.MixtralExperts):
        def forward(self, *args):
            return 2 * super().forward(*args)

    report = accelerate(randomize(Doubled(tiny_config("mixtral", experts_implementation="eager"))))
    assert "does not compute" in report.kept[""].reasons[0]


@torch.no_grad()
def test_an_eager_attention_that_does_more_stays(tiny_model, monkeypatch):
    plain = modeling_mixtral.eager_attention_forward
    monkeypatch.setattr(
        modeling_mixtral, "eager_attention_forward", lambda m, q, *args, **kw: plain(m, q.clamp(-8, 8), *args, **kw)
    )
    report = accelerate(tiny_model("mixtral"))
    assert "does not compute softmax attention" in report.kept["model.layers.0.self_attn"].reasons[0]


@pytest.mark.parametrize(
    ("family", "changes", "name", "reason"),
    [
        ("granitemoehybrid", {"hidden_act": "gelu"}, "mamba", "does not compute Mamba-2"),
        ("nemotron_h", {"time_step_limit": (0.0, 50.0)}, "mixer", "limits its time step"),
        ("kimi_linear", {"hidden_act": "gelu"}, "self_attn", "does not compute Kimi delta attention"),
    ],
)
def test_mixers_that_compute_something_else_stay(tiny_model, family, changes, name, reason):
    report = accelerate(tiny_model(family, every_layer=True, **changes))
    assert reason in report.kept[f"model.layers.0.{name}"].reasons[0]


@torch.no_grad()
def test_whatever_else_reads_latent_attention_s_keys_gets_them(tiny_model):
    model = tiny_model("deepseek_v3")
    attention = model.model.layers[0].self_attn
    latent, rotary = torch.randn(2, 1, 3, 16), torch.randn(2, 1, 3, 8)
    expected = attention.expand_kv(latent, rotary)
    accelerate(model)
    keys, values = attention.expand_kv(latent, rotary)
    assert torch.equal(torch.cat([keys, 2 * values], -1), torch.cat([expected[0], 2 * expected[1]], -1))


@pytest.mark.parametrize("change", ["clamped keys", "halved experts", "cubed routing", "parallel residual"])
@torch.no_grad()
def test_a_block_that_does_more_keeps_its_own_forward(tiny_model, monkeypatch, change):
    source = modeling_mixtral
    rotate, moe, router = source.apply_rotary_pos_emb, source.MixtralSparseMoeBlock, source.MixtralTopKRouter
    mix, route = moe.forward, router.forward

    def cubed(self, x):
        logits, weights, ids = route(self, x)
        return logits, weights**3, ids

    def parallel(self, x, **kwargs):
        mixed, _ = self.self_attn(hidden_states=self.input_layernorm(x), **kwargs)
        return x + mixed + self.mlp(self.post_attention_layernorm(x))

    patches = {
        "clamped keys": (source, "apply_rotary_pos_emb", lambda q, k, *angles: rotate(q, k.clamp(-1, 1), *angles)),
        "halved experts": (moe, "forward", lambda self, x: mix(self, x) / 2),
        "cubed routing": (router, "forward", cubed),
        "parallel residual": (source.MixtralDecoderLayer, "forward", parallel),
    }
    monkeypatch.setattr(*patches[change])
    model = tiny_model("mixtral")
    expected = model(IDS).logits
    accelerate(model)
    torch.testing.assert_close(model(IDS).logits, expected, rtol=2e-4, atol=2e-4)


@torch.no_grad()
def test_a_module_whose_calls_all_go_back_is_not_reported_as_moved():
    module = module_of(lambda self, x, z=None: rms(x) * self.weight * (1 if z is None else F.silu(z)))
    report, x = accelerate(module), torch.ones(2, 8)
    module(x)
    assert "arguments" in report.kept[""].reasons[0] and not report.moved
    module(x, x)
    assert "arguments" in report.moved[""].reasons[0]


@pytest.mark.parametrize(
    ("family", "name"), [("longcat_flash", "mlp.router.classifier"), ("jamba", "mamba.dt_proj")], ids=str
)
@torch.no_grad()
def test_a_linear_that_is_read_and_not_called_is_not_reported_as_moved(tiny_model, family, name):
    model = tiny_model(family)
    report = accelerate(model)
    model(IDS)
    assert "its parent reads its weight" in report.kept[f"model.layers.0.{name}"].reasons[0]


def test_a_delta_net_with_another_activation_stays(tiny_model):
    report = accelerate(tiny_model("qwen3_next", hidden_act="gelu"))
    assert "does not compute" in report.kept["model.layers.0.linear_attn"].reasons[0]
    assert "model.layers.0.linear_attn.out_proj" in report.moved


@torch.no_grad()
def test_modules_that_others_have_changed_stay(tiny_model):
    model = tiny_model("qwen3_moe")
    attention = model.model.layers[0].self_attn
    attention.q_proj.forward = types.MethodType(lambda self, x: 2 * F.linear(x, self.weight), attention.q_proj)
    nn.utils.parametrizations.weight_norm(attention.k_proj)
    expected = model(IDS).logits
    report = accelerate(model, skip=["norm"])
    nn.utils.parametrize.register_parametrization(attention.v_proj, "weight", nn.Identity())
    torch.testing.assert_close(model(IDS).logits, expected, rtol=2e-4, atol=2e-4)
    lines = " ".join(str(report).split())
    assert "model.layers.0.self_attn.q_proj Linear: another library has replaced its forward" in lines
    assert "k_proj ParametrizedLinear: its weights are computed at each call" in lines
    assert "model.layers.*.input_layernorm x2 Qwen3MoeRMSNorm: skip names it" in lines
    assert "model.layers.*.mlp.experts x2 experts: " in lines
    assert "model.embed_tokens Embedding" in lines


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: accelerate("gpt2"), "model is str; expected a torch.nn.Module"),
        (lambda model: accelerate(types.SimpleNamespace(model=model)), "pass the pipeline's .model"),
        (lambda model: accelerate(model, 3), "backend is int"),
        (lambda model: accelerate(model, skip=["mlp"]), "skip holds 'mlp'; expected any of experts"),
        (lambda model: accelerate(model, quant="int3"), "quant is 'int3'.*w8a8"),
        (lambda model: accelerate(model, quant=8), "quant is 8"),
        (lambda model: accelerate(model.to("meta")), "no loaded weights"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(hal.InvalidInput, match=message):
        call(nn.Linear(2, 2))


def test_a_failure_part_way_leaves_the_model_stock(tiny_model, monkeypatch):
    model, build = tiny_model("gpt_oss"), hal.Backend.build
    stock = copy.deepcopy(model)

    def fail_at_the_head(self, spec, **weights):
        if getattr(spec, "out_features", 0) == 61:
            raise MemoryError
        return build(self, spec, **weights)

    monkeypatch.setattr(hal.Backend, "build", fail_at_the_head)
    with pytest.raises(MemoryError):
        accelerate(model)
    assert torch.equal(model(IDS).logits, stock(IDS).logits)


@st.composite
def masks(draw):
    rows, queries = draw(st.integers(1, 3)), draw(st.integers(1, 9))
    keys = queries + draw(st.integers(0, 20))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    at, columns = torch.arange(queries)[:, None] + draw(st.integers(0, keys - queries)), torch.arange(keys)
    size = draw(st.integers(1, 6))
    patterns = {
        "causal": columns <= at,
        "window": (columns <= at) & (columns > at - size),
        "chunks": (columns <= at) & (columns // size == at // size),
        "blocks": columns // size == at // size,
        "prefix": (columns <= at) | (columns < size),
        "band": (columns - at).abs() < size,
        "full": torch.ones(queries, keys, dtype=torch.bool),
        "scattered": torch.rand(queries, keys, generator=generator) < 0.6,
    }
    pattern = draw(st.sampled_from(list(patterns)))
    real = torch.rand(rows, 1, 1, keys, generator=generator) < draw(st.sampled_from([1.0, 0.8, 0.3]))
    return patterns[pattern] & real


def test_any_mask_gives_sdpa_s_result(tiny_config, monkeypatch):
    module = modeling_mixtral.MixtralAttention(tiny_config("mixtral", attn_implementation="sdpa"), 0).eval()
    accelerate(module)
    attend, calls, original = ALL_ATTENTION_FUNCTIONS[module.config._attn_implementation], [], hal.Attention.__call__
    monkeypatch.setattr(hal.Attention, "__call__", lambda *args, **kw: calls.append(1) or original(*args, **kw))

    @settings(max_examples=250)
    @given(masks(), st.booleans())
    @torch.no_grad()
    def check(mask, additive):
        rows, _, queries, keys = mask.shape
        generator = torch.Generator().manual_seed(0)
        q, k, v = (torch.randn(rows, h, n, 16, generator=generator) for h, n in [(4, queries), (2, keys), (2, keys)])
        calls.clear()
        given_mask = torch.where(mask, 0.0, -torch.inf) if additive else mask
        ours = attend(module, q, k, v, given_mask, scaling=0.25)[0]
        torch.testing.assert_close(ours, sdpa_attention_forward(module, q, k, v, mask, scaling=0.25)[0])
        assert calls

    check()


@torch.no_grad()
def test_a_wrong_input_gets_the_module_s_usual_error():
    module = nn.Linear(4, 2)
    accelerate(module)
    for x in (torch.ones(3, 5), torch.ones(3, 4, dtype=torch.float64)):
        with pytest.raises(RuntimeError, match="mat1 and mat2"):
            module(x)

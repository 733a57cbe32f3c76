"""Kimi K3, which transformers lacks, against its Kimi Linear modules with K3's additions written out here."""

import json

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("transformers")
from safetensors.torch import load_file, save_file

from hal.models import check, load
from hal.models.testing import assert_close, random_checkpoint, stepped_logits

IDS = torch.arange(20) * 37 % 96
HIDDEN, NARROW, EXPERTS, SIZE, BLOCK = 64, 24, 6, 48, 2
K3 = {
    "hidden_act": "situ",
    "activation_situ_beta": 0.8,
    "activation_situ_linear_beta": 1.5,
    "attn_res_block_size": BLOCK,
    "routed_expert_hidden_size": NARROW,
    "latent_moe_use_norm": True,
    "mla_use_output_gate": True,
    "linear_attn_config": {"gate_lower_bound": -5.0, "use_full_rank_gate": True},
}


class K3Model:
    def __init__(self, stock, tensors):
        """Adds K3's tensors to `tensors`, and takes out those that it has in another form."""
        self.stock, self.tensors, self.generator = stock, tensors, torch.Generator().manual_seed(1)

    def new(self, name, *shape):
        noise = torch.randn(shape, generator=self.generator)
        self.tensors[f"model.{name}.weight"] = noise / shape[-1] ** 0.5 if len(shape) > 1 else 1 + noise / 3
        return self.tensors[f"model.{name}.weight"]

    def read(self, name, sums):
        values = torch.stack(sums)
        keys = F.rms_norm(values, (HIDDEN,), self.new(f"{name}_norm", HIDDEN), 1e-5)
        return ((keys @ self.new(f"{name}_proj", 1, HIDDEN).T).softmax(0) * values).sum(0)

    def mix(self, name, module, x):
        gate = F.linear(x, self.new(f"{name}.g_proj", module.o_proj.in_features, HIDDEN))
        if hasattr(module, "kv_b_proj"):
            module.o_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * gate.sigmoid())
            return module(x[None], attention_mask=torch.full((len(x), len(x)), -torch.inf).triu(1))[0][0]
        for half in "ab":
            del self.tensors[f"model.{name}.g_{half}_proj.weight"]
        decay = module.forget_gate
        raw = (decay.f_b_proj(decay.f_a_proj(x)) + decay.dt_bias).view(1, len(x), module.num_heads, -1)
        decay.register_forward_hook(lambda *_: -5 * (decay.A_log.exp() * raw).sigmoid())
        module.g_b_proj.register_forward_hook(lambda *_: gate)
        return module(x[None])[0]

    def feed_forward(self, name, module, x):
        if not hasattr(module, "experts"):
            return network(x, module.gate_proj.weight, module.up_proj.weight, module.down_proj.weight)
        _, weights, ids = module.gate(x)
        narrow, total = F.linear(x, self.new(f"{name}.routed_expert_down_proj", NARROW, HIDDEN)), 0
        for expert in range(EXPERTS):
            shapes = {"w1": (SIZE, NARROW), "w3": (SIZE, NARROW), "w2": (NARROW, SIZE)}
            matrices = [self.new(f"{name}.experts.{expert}.{key}", *shape) for key, shape in shapes.items()]
            total = total + (weights * (ids == expert)).sum(1, keepdim=True) * network(narrow, *matrices)
        total = F.rms_norm(total, (NARROW,), self.new(f"{name}.routed_expert_norm", NARROW), 1e-5)
        routed = F.linear(total, self.new(f"{name}.routed_expert_up_proj", HIDDEN, NARROW))
        return routed + self.feed_forward(name, module.shared_experts, x)

    def logits(self, ids):
        sums = [self.stock.model.embed_tokens(ids)]
        for index, layer in enumerate(self.stock.model.layers):
            name = f"layers.{index}"
            x = layer.input_layernorm(self.read(f"{name}.self_attention_res", sums))
            sums += [0] * (index % BLOCK == 0)
            sums[-1] = sums[-1] + self.mix(f"{name}.self_attn", layer.self_attn, x)
            x = layer.post_attention_layernorm(self.read(f"{name}.mlp_res", sums))
            sums[-1] = sums[-1] + self.feed_forward(f"{name}.block_sparse_moe", layer.mlp, x)
        return self.stock.lm_head(self.stock.model.norm(self.read("output_attn_res", sums)))


def network(x, gate, up, down):
    gate, up = F.linear(x, gate), F.linear(x, up)
    return F.linear(0.8 * (gate / 0.8).tanh() * gate.sigmoid() * 1.5 * (up / 1.5).tanh(), down)


@torch.no_grad()
def test_kimi_k3_runs_as_written_out(cpu, tmp_path):
    stock = random_checkpoint("kimi_linear", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    expected = K3Model(stock, tensors).logits(IDS)
    save_file(
        {f"language_model.{name}": value.clone() for name, value in tensors.items()}, tmp_path / "model.safetensors"
    )
    text = json.loads((tmp_path / "config.json").read_text()) | K3
    config = {"model_type": "kimi_k3", "text_config": text, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(config))

    assert any("transformers lacks" in note for note in check(tmp_path, cpu).notes)
    (found,) = stepped_logits(load(tmp_path, cpu, capture=True), [IDS], [17], graph=True)
    assert_close(found, expected, torch.float32)

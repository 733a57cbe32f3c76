"""Each family's defaults and specs, against transformers' config classes and modules."""

import copy

import pytest
import torch

import hal
from hal.models import model_specs
from hal.models._families import FAMILIES
from hal.models._families.hybrid import K3_FIELDS

transformers = pytest.importorskip("transformers")

# transformers turns these into other fields as it reads them.
DERIVED = {"head_dim", "num_key_value_heads", "layer_types", "mlp_layer_types", "mlp_only_layers", "sliding_window"}
DERIVED |= {"layer_rope_theta", "mamba_d_head", "moe_layer_end_index"}
DERIVED |= {"num_attention_heads_per_layer", "ple_embed_dim", "ple_layer_ids", "norm_kind"}
DERIVED |= {"moe_layers", "no_rope_layers"}
DERIVED |= {"index_pool_ratio"}
DERIVED |= {"indexer_types"}
DERIVED |= K3_FIELDS.keys()
TAKEN_AS_ARGUMENTS = {
    "index_topk_pattern",
    "index_topk_freq",
    "index_skip_topk_offset",
    "global_head_dim",
    "num_global_key_value_heads",
    "rope_theta",
    "rope_parameters",
    "partial_rotary_factor",
    "full_attention_interval",
    "num_hash_layers",
    "rotary_dim",
    "first_k_dense_replace",
}
MULTIMODAL = [name for name, family in FAMILIES.items() if family.has_vision_tower]
SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
SMALL |= {"num_key_value_heads": 2, "intermediate_size": 24, "num_experts_per_tok": 2, "max_position_embeddings": 64}
QWEN = {"num_experts": 6, "moe_intermediate_size": 12}
ROUTED = {"n_routed_experts": 8, "moe_intermediate_size": 12, "first_k_dense_replace": 1, "num_key_value_heads": 4}
LATENT = ROUTED | {"kv_lora_rank": 8, "q_lora_rank": 8}
DELTA = QWEN | {"head_dim": 32, "full_attention_interval": 2, "shared_expert_intermediate_size": 20}
DELTA |= {"linear_key_head_dim": 4, "linear_value_head_dim": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
QWEN_INDEXER = {f"indexer_{name}": 1 for name in ("n_heads", "kv_heads", "budget", "compress_ratio")}
QWEN_INDEXER |= {"indexer_head_dim": 256}
GRANITE = {"attention_multiplier": 0.2, "attention_bias": True}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 3.0}
CASES = [
    ("qwen2_moe", QWEN | {"shared_expert_intermediate_size": 20, "use_sliding_window": True, "sliding_window": 3}),
    ("qwen2_moe", QWEN | {"shared_expert_intermediate_size": 20, "decoder_sparse_step": 2, "qkv_bias": False}),
    ("qwen3_moe", QWEN | {"head_dim": 16, "mlp_only_layers": [1], "rope_theta": 50.0, "rope_scaling": YARN}),
    ("qwen3_moe", QWEN | {"use_sliding_window": True, "sliding_window": 3, "rope_scaling": LLAMA3}),
    ("qwen3_moe", QWEN | {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}, "hidden_act": "gelu"}),
    ("qwen3_vl_moe_text", QWEN | {"head_dim": 128, "norm_topk_prob": False}),
    ("qwen3_next", DELTA | {"attention_bias": True}),
    ("qwen3_5_moe_text", DELTA),
    ("mixtral", {"sliding_window": 4, "rope_scaling": {"type": "linear", "factor": 2.0}, "attention_bias": True}),
    ("deepseek_v2", LATENT | {"n_group": 4, "topk_group": 1}),
    ("deepseek_v2", LATENT | {"n_group": 4, "topk_group": 1, "topk_method": "group_limited_greedy"}),
    ("deepseek_v3", LATENT | {"n_group": 2, "topk_group": 1, "n_shared_experts": 2}),
    ("glm4_moe", ROUTED | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
    ("glm4_moe", ROUTED | {"partial_rotary_factor": 1.0, "norm_topk_prob": False}),
    ("gpt_oss", {"num_local_experts": 6, "head_dim": 16, "sliding_window": 3, "swiglu_limit": 1.0}),
    ("olmoe", {"num_experts": 6}),
    ("granite", GRANITE),
    ("granitemoe", GRANITE),
    ("granitemoeshared", GRANITE | {"shared_intermediate_size": 20}),
    ("granitemoehybrid", GRANITE | {"shared_intermediate_size": 20, "layer_types": ["attention"] * 2}
     | {"mamba_n_heads": 4}),
]  # fmt: skip


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_are_those_of_the_config_class(family):
    stock = transformers.AutoConfig.for_model(family).get_text_config()
    table = FAMILIES[family]
    for name in table.defaults.keys() - table.fixed.keys() - DERIVED - TAKEN_AS_ARGUMENTS:
        for spelling in table.spellings.get(name, (name,))[:1]:
            assert getattr(stock, spelling) == table.defaults[name], name


@pytest.mark.parametrize("family", [*FAMILIES, *(f"{family}_text" for family in MULTIMODAL)])
def test_a_bare_config_gives_the_specs_of_one_that_transformers_wrote_out(family):
    # These families' defaults alone make no model.
    given = {
        "deepseek_v2": {"num_experts_per_tok": 6},
        "dots1": {"num_experts_per_tok": 6, "n_routed_experts": 64},
        "qwen4_exp": {"text_config": QWEN_INDEXER},
        "qwen4_exp_text": QWEN_INDEXER,
        "glm4v_moe": {"text_config": {"head_dim": 128}},
        "glm4v_moe_text": {"head_dim": 128},
    }.get(family, {})
    written = transformers.AutoConfig.for_model(family, **copy.deepcopy(given)).to_dict()
    bare, full = model_specs({"model_type": family, **given}), model_specs(written)
    assert vars(bare) | {"notes": ()} == vars(full) | {"notes": ()}


@pytest.mark.parametrize(("family", "fields"), CASES, ids=[f"{family}-{i}" for i, (family, _) in enumerate(CASES)])
@torch.no_grad()
def test_ops_built_from_the_specs_compute_what_the_familys_modules_do(family, fields):
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(SMALL | fields))
    specs = model_specs({"model_type": family, **SMALL, **fields}, dtype="float32")
    assert specs.layers == model_specs(config.to_dict(), dtype="float32").layers
    assert not specs.not_covered

    torch.manual_seed(0)
    stock = transformers.AutoModel.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).eval()
    for tensor in stock.state_dict().values():
        tensor.normal_(0, 0.3) if tensor.is_floating_point() else tensor.random_(0, 8)
    seen = {}

    def keep(module, args, kwargs, out):
        x = args[0] if args else kwargs.get("hidden_states")
        seen[module] = x, out[0] if isinstance(out, tuple) else out

    for module in stock.modules():
        module.register_forward_hook(keep, with_kwargs=True)
    ids = torch.randint(50, (9,))
    stock(ids[None], use_cache=False)

    backend = hal.get_backend("reference")
    for layer, roles in zip(stock.layers, specs.layers, strict=True):
        x, expected = seen[layer.input_layernorm]
        torch.testing.assert_close(backend.build(roles["input_norm"], weight=layer.input_layernorm.weight)(x), expected)
        assert hasattr(layer, "linear_attn") == ("deltanet" in roles)
        if "qkv" in roles:
            x, expected = seen[layer.self_attn]
            assert_near(attend(backend, roles, layer.self_attn, x[0]), expected[0])
        elif "deltanet" in roles:
            net, spec = layer.linear_attn, roles["deltanet"]
            assert spec.tensors()["conv_weight"].shape == net.conv1d.weight[:, 0].shape
            assert (spec.key_dim, spec.value_dim, spec.num_value_heads) == (
                net.head_k_dim,
                net.head_v_dim,
                net.num_v_heads,
            )
        block = layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp
        x, expected = seen[block]
        if hasattr(layer, "shared_mlp"):
            expected = expected + seen[layer.shared_mlp][1]
        assert_near(feed_forward(backend, roles, layer, block, x[0], ids), expected[0])


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def attend(backend, roles, module, x):
    spec = roles["qkv"]

    def joined(kind):
        q, k, v = (getattr(getattr(module, f"{of}_proj"), kind) for of in "qkv")
        if q is None or not spec.output_gate:
            return None if q is None else torch.cat([q, k, v])
        q, gate = (half.flatten(0, 1) for half in q.unflatten(0, (-1, 2, spec.attention.head_dim)).unbind(1))
        return torch.cat([q, k, v, gate])

    norms = {name: getattr(module, name).weight for name in ("q_norm", "k_norm") if hasattr(module, name)}
    attention = backend.build(roles["attention"], sinks=getattr(module, "sinks", None))
    cache = attention.new_cache(1)
    batch = hal.Batch.create([len(x)], [len(x)], [[0]], cache.block_size)
    q = backend.build(spec, weight=joined("weight"), bias=joined("bias"), **norms)(x, cache, batch)
    out = attention(q[0], cache, batch) * q[1].sigmoid() if spec.output_gate else attention(q, cache, batch)
    return backend.build(roles["output"], weight=module.o_proj.weight, bias=module.o_proj.bias)(out.flatten(1))


def matrices(mlp):
    if hasattr(mlp, "input_linear"):
        return mlp.input_linear.weight, mlp.output_linear.weight
    return torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), mlp.down_proj.weight


def feed_forward(backend, roles, layer, block, x, ids):
    if "mlp" in roles:
        w13, w2 = matrices(block)
        dense = backend.build(roles["mlp"], w13=w13[None], w2=w2[None])
        return dense(x, torch.ones(len(x), 1), torch.zeros_like(ids)[:, None])
    router, experts = block.gate if hasattr(block, "gate") else block.router, block.experts
    tensors = {
        "w13": experts.gate_up_proj,
        "w2": experts.down_proj,
        "router_weight": router.weight,
        "logit_bias": getattr(router, "bias", None),
        "selection_bias": getattr(router, "e_score_correction_bias", None),
    }
    if hasattr(experts, "down_proj_bias"):  # GPT-OSS: transposed, with gates and ups interleaved
        w13, b13 = (
            torch.cat([t[..., ::2], t[..., 1::2]], -1) for t in (experts.gate_up_proj, experts.gate_up_proj_bias)
        )
        tensors |= {"w13": w13.mT, "w2": experts.down_proj.mT, "b13": b13, "b2": experts.down_proj_bias}
    for owner, name in ((block, "shared_expert"), (block, "shared_experts"), (layer, "shared_mlp")):
        if hasattr(owner, name):
            tensors["shared_w13"], tensors["shared_w2"] = matrices(getattr(owner, name))
    if hasattr(block, "shared_expert_gate"):
        tensors["shared_gate"] = block.shared_expert_gate.weight[0]
    return backend.build(roles["moe"], **tensors)(x, token_ids=ids)

"""Accelerated models against their own eager code."""

import copy
import importlib
import re

import pytest
import torch

pytest.importorskip("transformers")

import hal
from hal.integrations.transformers import accelerate

# The one name for the cache that every supported version takes.
pytestmark = pytest.mark.filterwarnings("ignore::hal.FallbackWarning", "ignore:`past_key_values` is deprecated")

ALL = {"experts", "linear", "norm", "attention"}
LATENT = ALL - {"attention"} | {"latent_attention", "moe"}
FAMILIES = {
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "deepseek_v4": ALL,
    "gemma2": ALL - {"experts"},
    "glm4_moe": ALL | {"moe"},
    "gpt_oss": ALL,
    "granitemoe": ALL | {"moe"},
    "granitemoeshared": ALL | {"moe"},
    "llama4_text": ALL - {"experts"},
    "minimax_m2": ALL,
    "mixtral": ALL | {"moe"},
    "nemotron_h": ALL,
    "olmo_hybrid": ALL - {"experts"},
    "olmoe": ALL | {"moe"},
    "phimoe": ALL - {"norm"},
    "qwen2_moe": ALL,
    "qwen3_5_moe_text": ALL | {"deltanet"},
    "qwen3_moe": ALL | {"moe"},
    "qwen3_next": ALL | {"deltanet"},
}
IDS = torch.randint(1, 61, (3, 11), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(11) >= torch.tensor([[0], [4], [10]])).long()
RIGHT = LEFT.flip(1)
HOLES = torch.tensor([[1] * 11, [0, 1, 1, 0, 0, 1, 1, 1, 0, 1, 1], [1, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1]])


def pair(model, backend=None):
    fast = copy.deepcopy(model)
    report = accelerate(fast, backend)
    report.at_first = set(report.moved)
    return fast, report


def went_back(report):
    """The modules of which any call went back, or all."""
    entries = report.moved | report.kept
    return {name: entry.reasons for name, entry in entries.items() if entry.reasons and name in report.at_first}


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-4, atol=2e-4)


def generated(model, mask, **options):
    options = {"max_new_tokens": 5, "do_sample": False, **options}
    out = model.generate(IDS, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **options)
    return out.sequences, torch.stack(out.logits)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_family_matches_eager(tiny_model, family):
    stock = tiny_model(family)
    fast, report = pair(stock)
    close(fast(IDS).logits, stock(IDS).logits)
    close(generated(fast, LEFT), generated(stock, LEFT))
    assert {entry.op for entry in report.moved.values()} == FAMILIES[family], report
    assert not went_back(report)
    for name, module in fast.named_modules():
        assert not module._parameters or name in report.moved or name in report.kept


# Every module of a kind that hal has moves, and no call goes back. What stays is at most the embedding, routers and
# these, for which hal has no op: LayerNorms, and convolutions that are no part of a mixer.
WHOLE = """
    afmoe aria_text axk1 axk2 bailing_hybrid beam deepseek_v2 deepseek_v3 deepseek_v32 dots1 dots3_note_text
    ernie4_5_moe exaone_moe flex_olmo flint gemma4_text glm4_moe glm4_moe_lite glm_moe_dsa gpt_oss granitemoe
    granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 kimi_linear kolibri1 laguna lara_mini lfm2_moe
    longcat_flash mellum mimo_v2_flash minicpm5_moe minimax_m2 minimax_m3_vl_text mistral4 mixtral nemotron_h olmoe
    param2moe phimoe qwen2_moe qwen3_5_moe_text qwen3_moe qwen3_next qwen4_exp_text qwen4_moe_text sarvam_mla sarvam_moe
    solar_open
""".split()  # noqa: SIM905
IN_PART = """
    cohere2_moe deepseek_v4 ergo hy_v4 inkling_text inkling2_text jamba jetmoe llama4_text minimax zaya
""".split()  # noqa: SIM905
# One of each mixer and each kind of sparse attention, with the op that runs it.
IN_CI = {
    "granitemoehybrid": "mamba2",
    "kimi_linear": "deltanet",
    "deepseek_v32": "latent_attention",
    "minimax_m3_vl_text": "attention",
}
STAYS_ON_OLDEST = {
    "axk2": "depends on the name of the attention implementation",
    "deepseek_v32": "depends on the name of the attention implementation",
    "glm_moe_dsa": "depends on the name of the attention implementation",
    "longcat_flash": "does not follow transformers' experts interface",
    "minimax_m3_vl_text": "depends on the name of the attention implementation",
    "nemotron_h": "limits its time step",
}
# These hold a router's bias, or a low-rank gate around a norm that moves.
HOLDERS = ("AfmoeSparseMoeBlock", "Ernie4_5_MoeStatics", "AXK2GatedRMSNorm")


def is_whole(report):
    left = [entry for entry in report.kept.values() if not re.search("router|Router", entry.name + entry.module_class)]
    has_no_op = re.compile("|".join(["Embedding$", "^LayerNorm$", "^Conv1d$", *HOLDERS]))
    return all(has_no_op.search(entry.module_class) for entry in left) and not went_back(report)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.extended) for name in WHOLE + IN_PART]
)
@torch.no_grad()
def test_every_kind_of_layer_of_a_family(tiny_model, is_oldest_transformers, family):
    stock = tiny_model(family, every_layer=True)
    fast, report = pair(stock)
    close(fast(IDS).logits, stock(IDS).logits)
    close(generated(fast, LEFT, max_new_tokens=3), generated(stock, LEFT, max_new_tokens=3))
    if is_oldest_transformers and family in STAYS_ON_OLDEST:
        assert any(STAYS_ON_OLDEST[family] in entry.reasons[0] for entry in report.kept.values()), report
        assert not went_back(report)
    else:
        assert is_whole(report) == (family in WHOLE), report
        assert IN_CI.get(family, "linear") in {entry.op for entry in report.moved.values()}


@pytest.mark.extended
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}], ids=["beams", "static"])
@pytest.mark.parametrize("family", [*IN_CI, "bailing_hybrid", "nemotron_h", "deepseek_v3"])
def test_ways_to_generate_with_latents_and_states(tiny_model, family, options):
    stock = tiny_model(family, every_layer=True, attention="sdpa")
    fast, report = pair(stock)
    close(generated(fast, LEFT, **options), generated(stock, LEFT, **options))
    assert not went_back(report)


@pytest.mark.extended
@pytest.mark.parametrize("family", [*IN_CI, "bailing_hybrid", "nemotron_h"])
@torch.no_grad()
def test_latents_and_states_in_bfloat16(tiny_model, is_oldest_transformers, family):
    stock = tiny_model(family, every_layer=True, dtype=torch.bfloat16)
    exact = copy.deepcopy(stock).float()(IDS).logits
    fast, report = pair(stock)
    ours, theirs = ((model(IDS).logits - exact).norm(dim=-1).median() for model in (fast, stock))
    assert ours < 1.25 * theirs
    assert generated(fast, LEFT)[1].isfinite().all()
    assert is_whole(report) != (is_oldest_transformers and family in STAYS_ON_OLDEST), report


@pytest.mark.parametrize(
    ("mask", "use_cache", "goes_back"),
    [(LEFT, True, False), (RIGHT, False, False), (RIGHT, True, True), (HOLES, False, True)],
    ids=["left", "right", "right, cached", "holes"],
)
@torch.no_grad()
def test_mamba_leaves_out_only_the_padding_that_changes_nothing(tiny_model, mask, use_cache, goes_back):
    stock = tiny_model("granitemoehybrid", every_layer=True)
    fast, report = pair(stock)
    ours, theirs = (model(IDS, attention_mask=mask, use_cache=use_cache).logits for model in (fast, stock))
    close(ours[mask.bool()], theirs[mask.bool()])
    assert ("model.layers.0.mamba" in went_back(report)) == goes_back


@torch.no_grad()
def test_latent_attention_expands_no_keys_unless_a_hook_wants_them(tiny_model, monkeypatch):
    stock = tiny_model("deepseek_v3")
    fast, report = pair(stock)
    expected, attention, seen = generated(stock, LEFT), fast.model.layers[0].self_attn, []
    with monkeypatch.context() as patch:
        patch.setattr(type(attention), "expand_kv", None)
        close(generated(fast, LEFT), expected)
    attention.kv_b_proj.register_forward_hook(lambda *_: seen.append(1))
    close(generated(fast, LEFT), expected)
    assert len(seen) == 5 and "expanded the keys" in str(report)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss", "deepseek_v3"])
@torch.no_grad()
def test_16_bit_is_as_close_to_float32_as_stock(tiny_model, family, dtype):
    stock = tiny_model(family, dtype=dtype)
    exact = copy.deepcopy(stock).float()(IDS).logits
    fast, report = pair(stock)
    # The median passes over the few tokens whose routing is a near-tie.
    ours, theirs = ((model(IDS).logits - exact).norm(dim=-1).median() for model in (fast, stock))
    assert ours < 1.25 * theirs
    assert {entry.op for entry in report.moved.values()} == FAMILIES[family], report
    assert not went_back(report)


@pytest.mark.parametrize("mask", [LEFT, RIGHT, HOLES], ids=["left", "right", "holes"])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["qwen3_next", "mixtral"])
@torch.no_grad()
def test_padded_batches(tiny_model, family, attention, mask):
    stock = tiny_model(family, attention=attention)
    fast, report = pair(stock)
    ours, theirs = (model(IDS, attention_mask=mask).logits for model in (fast, stock))
    close(ours[mask.bool()], theirs[mask.bool()])
    assert ours.isfinite().all()
    if mask is not RIGHT:
        close(generated(fast, mask), generated(stock, mask))
    assert not went_back(report)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"cache_implementation": "static"}, {"use_cache": False}, {"prefill_chunk_size": 4}],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "mixtral"])
def test_ways_to_generate(tiny_model, family, options):
    stock = tiny_model(family, attention="sdpa")
    fast, report = pair(stock)
    for mask in (LEFT, torch.ones_like(LEFT)):
        close(generated(fast, mask, **options), generated(stock, mask, **options))
    assert not went_back(report)


def test_assisted_generation_rolls_the_delta_net_back(tiny_model, is_oldest_transformers):
    if is_oldest_transformers:
        pytest.skip("transformers 5.19 has no assisted generation for models with recurrent states")
    stock = tiny_model("qwen3_next")
    fast, report = pair(stock)
    prompt = IDS[:1, :4].repeat(1, 3)
    ours, theirs = (model.generate(prompt, max_new_tokens=6, prompt_lookup_num_tokens=3) for model in (fast, stock))
    assert torch.equal(ours, theirs)
    assert "assisted generation" in str(report)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "granitemoehybrid", "kimi_linear", "mixtral"])
@torch.no_grad()
def test_a_cache_passes_between_stock_and_accelerated(tiny_model, family):
    stock = tiny_model(family, every_layer=True)
    fast, _ = pair(stock)
    cache, steps = None, []
    for model, ids in zip([fast, stock, fast, stock, fast], IDS.split([2, 1, 4, 3, 1], 1), strict=True):
        out = model(ids, past_key_values=cache, use_cache=True)
        cache, steps = out.past_key_values, [*steps, out.logits]
    close(torch.cat(steps, 1), stock(IDS).logits)


@torch.no_grad()
def test_packed_sequences(tiny_model):
    stock = tiny_model("qwen3_moe", attention="sdpa")
    fast, report = pair(stock)
    positions = torch.tensor([[0, 1, 2, 3, 0, 0, 1, 2, 3, 4, 5]])
    packed = fast(IDS[:1], position_ids=positions, use_cache=False).logits
    close(packed, torch.cat([stock(ids).logits for ids in IDS[:1].split([4, 1, 6], 1)], 1))
    assert not went_back(report)


@torch.no_grad()
def test_an_encoder_decoder_with_cross_attention():
    from transformers import BartConfig, BartModel

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sides = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    stock = BartModel(BartConfig(vocab_size=61, d_model=16, init_std=0.4, **sides)).eval()
    fast, report = pair(stock)
    for mask in (None, RIGHT):
        ours, theirs = (model(IDS, mask, IDS[:, :4]).last_hidden_state for model in (fast, stock))
        close(ours, theirs)
    assert sum(entry.op == "attention" for entry in report.moved.values()) == 3
    assert not went_back(report)


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss"])
@pytest.mark.parametrize("name", ["reference", "portable"])
@torch.no_grad()
def test_other_backends(tiny_model, family, name):
    backend = hal.get_backend("cpu").with_kernel(name) if name == "portable" else name
    stock = tiny_model(family)
    fast, report = pair(stock, backend)
    close(generated(fast, LEFT, max_new_tokens=2), generated(stock, LEFT, max_new_tokens=2))
    assert {entry.support.kernel for entry in report.moved.values()} == {name}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ascend", "biren", "corex"])
@torch.no_grad()
def test_emulated_vendors_that_repack_their_weights(tiny_model, name, request):
    request.addfinalizer(importlib.import_module(f"hal_backends.{name}._stand_in").uninstall)
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "head_dim": 64}
    stock = tiny_model("qwen3_5_moe_text", dtype=torch.bfloat16, **sizes)
    exact = copy.deepcopy(stock).float()(IDS, attention_mask=HOLES).logits
    fast, report = pair(stock, hal.get_backend(name, emulate=True))
    errors = ((model(IDS, attention_mask=HOLES).logits - exact).norm(dim=-1)[HOLES.bool()] for model in (fast, stock))
    ours, theirs = (error.median() for error in errors)
    assert ours < 1.5 * theirs
    assert generated(fast, LEFT, max_new_tokens=2)[1].isfinite().all()
    assert {entry.op for entry in report.moved.values()} == ALL | {"deltanet"}, report
    assert not went_back(report)
    torch.testing.assert_close(fast.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_continuous_batching(tiny_model, is_oldest_transformers):
    from transformers import ContinuousBatchingConfig, GenerationConfig

    stock = tiny_model("qwen3_moe", attention="sdpa")
    fast, report = pair(stock)
    prompts = [IDS[0].tolist(), IDS[1, :4].tolist()]
    settings = GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=16)
    results = fast.generate_batch(prompts, settings, continuous_batching_config=batching, progress_bar=False)
    expected = [stock.generate(torch.tensor([ids]), max_new_tokens=3)[0, -3:].tolist() for ids in prompts]
    assert [result.generated_tokens for result in results.values()] == expected
    # In 5.19 the attention function itself fills the paged cache.
    assert set(went_back(report).values()) == ({("it got cache",)} if is_oldest_transformers else set())

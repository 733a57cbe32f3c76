"""What users do to a model after `accelerate`, and what it leaves alone."""

import copy
import gc
import pickle
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

pytest.importorskip("transformers")

from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import hal
from hal.core.graph.state import capturing
from hal.integrations.transformers import accelerate, restore

pytestmark = pytest.mark.filterwarnings("ignore::hal.FallbackWarning")

IDS = torch.randint(1, 61, (2, 9), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def assert_same(ours, theirs):
    torch.testing.assert_close(logits(ours), logits(theirs), rtol=2e-4, atol=2e-4)


def calls_of(monkeypatch, op_class):
    calls, original = [], op_class.__call__
    monkeypatch.setattr(op_class, "__call__", lambda *a, **k: calls.append(1) or original(*a, **k))
    return calls


def live_bytes():
    """Of the tensors made since `gc.freeze`."""
    gc.collect()
    with torch._C.DisableTorchFunctionSubclass():
        storages = [t.untyped_storage() for t in gc.get_objects() if issubclass(type(t), torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


# GPT-OSS stores its experts transposed and interleaved, so the op holds them in place of the module.
@pytest.fixture(params=["gpt_oss", "qwen3_5_moe_text", "granitemoe"])
def models(request, tiny_model):
    stock = tiny_model(request.param)
    fast = copy.deepcopy(stock)
    accelerate(fast)
    return fast, stock


def experts_calls(monkeypatch):
    """Of the experts, alone or with their router."""
    calls = calls_of(monkeypatch, hal.Experts)
    original = hal.MoE.__call__
    monkeypatch.setattr(hal.MoE, "__call__", lambda *a, **k: calls.append(1) or original(*a, **k))
    return calls


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "granitemoehybrid", "kimi_linear", "qwen3_moe"])
def test_every_module_that_is_reported_as_moved_really_runs(tiny_model, monkeypatch, family):
    model = tiny_model(family, every_layer=True)
    report = accelerate(model)
    ops = (hal.Experts, hal.MoE, hal.Linear, hal.Norm, hal.Attention, hal.LatentAttention, hal.DeltaNet, hal.Mamba2)
    calls = {op.__name__.lower(): calls_of(monkeypatch, op) for op in ops}
    logits(model)
    # A module whose parent's op does its work makes no call of its own.
    callers = [
        entry.op.replace("_", "")
        for name, entry in report.moved.items()
        if (parent := report.moved.get(name.rpartition(".")[0])) is None
        or parent.op not in (entry.op, "moe")
        or (parent.op == "moe" and entry.op not in ("moe", "experts"))
    ]
    assert {op: len(made) for op, made in calls.items() if made} == Counter(callers)
    assert not [entry for entry in report.kept.values() if "Norm" in entry.module_class]


def test_whole_blocks_pass_over_transformers_python(tiny_model, monkeypatch):
    stock, fast = tiny_model("granitemoe"), tiny_model("granitemoe")
    expected = stock.generate(IDS, max_new_tokens=3)
    accelerate(fast)
    for module in fast.model.layers[0].modules():
        monkeypatch.setattr(type(module), "forward", None)
    assert torch.equal(fast.generate(IDS, max_new_tokens=3), expected)


@pytest.mark.parametrize(
    "name", ["input_layernorm", "self_attn", "self_attn.k_norm", "self_attn.o_proj", "mlp.experts"]
)
def test_a_hook_inside_a_whole_block_still_fires(tiny_model, name):
    models = tiny_model("qwen3_moe"), tiny_model("qwen3_moe")
    accelerate(models[0])
    logits(models[0])
    for model in models:
        module = model.model.layers[0].get_submodule(name)
        module.register_forward_hook(lambda _, args, out: 2 * out if torch.is_tensor(out) else (2 * out[0], out[1]))
    assert_same(*models)


def test_a_hook_on_a_mixer_s_forget_gate_still_fires(tiny_model):
    models = [tiny_model("kimi_linear", every_layer=True) for _ in range(2)]
    accelerate(models[0])
    for model in models:
        model.model.layers[0].self_attn.forget_gate.register_forward_hook(lambda _, args, out: out / 4)
    assert_same(*models)


@torch.no_grad()
def test_a_decoder_asked_to_attend_both_ways(tiny_model):
    stock, fast = (tiny_model("qwen3_moe", attention="sdpa") for _ in range(2))
    accelerate(fast)
    ours, theirs = (model(IDS, is_causal=False).logits for model in (fast, stock))
    torch.testing.assert_close(ours, theirs, rtol=2e-4, atol=2e-4)
    assert not torch.allclose(theirs, logits(stock), atol=1e-2)


class Marked(torch.Tensor):
    """Stands for a quantised or sharded tensor, whose memory a kernel must not read."""


@pytest.mark.parametrize(
    ("op", "path", "position"),
    [(hal.Experts, "mlp.experts", at) for at in range(3)] + [(hal.Norm, "linear_attn.norm", at) for at in range(2)],
)
@torch.no_grad()
def test_a_tensor_subclass_in_any_input_is_left_to_the_module(tiny_model, monkeypatch, op, path, position):
    model = tiny_model("qwen3_5_moe_text")
    module, seen = model.get_submodule(f"model.layers.0.{path}"), []
    with module.register_forward_hook(lambda _, args, out: seen.append((list(args), out.clone()))):
        logits(model)
    ((args, expected),) = seen
    accelerate(model)
    calls = calls_of(monkeypatch, op)
    module(*args)
    args[position] = args[position].as_subclass(Marked)
    torch.testing.assert_close(module(*args).as_subclass(torch.Tensor), expected)
    assert len(calls) == 1


@pytest.mark.parametrize("projection", ["q_proj", "k_proj", "v_proj"])
def test_a_tensor_subclass_in_attention_is_left_to_the_module(tiny_model, monkeypatch, projection):
    stock = tiny_model("granitemoe")
    fast = copy.deepcopy(stock)
    accelerate(fast)
    last = fast.model.layers[-1].self_attn
    last.get_submodule(projection).register_forward_hook(lambda _, args, out: out.as_subclass(Marked))
    calls = calls_of(monkeypatch, hal.Attention)
    torch.testing.assert_close(logits(fast).as_subclass(torch.Tensor), logits(stock), rtol=2e-4, atol=2e-4)
    assert len(calls) == len(fast.model.layers) - 1


def test_generating_builds_nothing_again(models, monkeypatch):
    fast, _ = models
    fast.generate(IDS, max_new_tokens=2)
    monkeypatch.setattr(hal.Backend, "build", None)
    assert fast.num_parameters() and fast.get_memory_footprint() and fast.dtype and repr(fast.requires_grad_(False))
    assert fast.generate(IDS, max_new_tokens=4).shape == (2, 13)


def test_no_class_and_no_config_changes(tiny_model, monkeypatch):
    model = tiny_model("qwen3_next", attention="sdpa")
    sibling = type(model)(model.config).eval()  # shares the config object
    logits(model)
    classes = {base for module in model.modules() for base in type(module).__mro__}
    before = {cls: dict(vars(cls)) for cls in classes}, copy.deepcopy(vars(model.config)), list(model.state_dict())
    types, random_state = [type(module) for module in model.modules()], torch.get_rng_state()
    accelerate(model)
    assert ({cls: dict(vars(cls)) for cls in classes}, vars(model.config), list(model.state_dict())) == before
    assert [type(module) for module in model.modules()] == types
    assert torch.equal(torch.get_rng_state(), random_state)
    calls = [calls_of(monkeypatch, op) for op in (hal.Attention, hal.Linear)]
    logits(sibling)
    assert calls == [[], []]


def test_save_pretrained_writes_the_original_files(models, tmp_path):
    fast, stock = models
    logits(fast)
    fast.save_pretrained(tmp_path / "fast")
    stock.save_pretrained(tmp_path / "stock")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("fast", "stock"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert (tmp_path / "fast/config.json").read_text() == (tmp_path / "stock/config.json").read_text()
    assert_same(fast, stock)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "fast")
    accelerate(loaded)
    assert_same(loaded, stock)


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe"])
def test_memory_holds_one_copy_of_the_weights(tiny_model, family, request):
    tiny_model(family)  # so that its imports are frozen too
    gc.freeze()
    request.addfinalizer(gc.unfreeze)
    model = tiny_model(family, intermediate_size=2048)
    size = live_bytes()
    report = accelerate(model)
    logits(model)
    assert live_bytes() < 1.1 * size
    state = model.state_dict()
    assert live_bytes() < 1.1 * size
    del state
    logits(model)
    model.bfloat16()
    assert live_bytes() < 0.6 * size
    logits(model)
    del model
    assert live_bytes() < 0.05 * size
    assert report.moved


def test_a_deleted_model_is_freed_without_the_cycle_collector(tiny_model):
    model = tiny_model("gpt_oss")
    gc.disable()
    try:
        accelerate(model)
        logits(model)
        alive = [weakref.ref(thing) for thing in (*model.modules(), *model.parameters())]
        del model
        assert not any(reference() is not None for reference in alive)
    finally:
        gc.enable()


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict(models, randomize, assign):
    fast, stock = models
    logits(fast)
    fast.load_state_dict(copy.deepcopy(randomize(stock, seed=1).state_dict()), assign=assign)
    assert_same(fast, stock)


@pytest.mark.parametrize("edit", ["in_place", "through_data", "new_data"])
def test_edits_to_weights_are_followed(models, edit):
    for model in models:
        logits(model.bfloat16())
        with torch.no_grad():
            for parameter in model.parameters():
                if edit == "new_data":
                    parameter.data = -parameter.data
                else:
                    (parameter if edit == "in_place" else parameter.data).neg_()
    fast, stock = models
    accelerate(stock)
    assert torch.equal(logits(fast), logits(stock))


def test_to_another_dtype_and_back(models, monkeypatch):
    fast, stock = models
    calls = experts_calls(monkeypatch)
    assert logits(fast.bfloat16()).dtype == logits(stock.bfloat16()).dtype
    assert_same(fast.float(), stock.float())
    assert len(calls) == 4


def test_a_dtype_without_kernels_goes_back_with_a_warning(tiny_model):
    stock, fast = tiny_model("qwen3_moe").double(), tiny_model("qwen3_moe")
    report = accelerate(fast)
    with pytest.warns(hal.FallbackWarning, match="goes back to transformers.*float64"):
        assert torch.equal(logits(fast.double()), logits(stock))
    assert "float64" in report.kept["lm_head"].reasons[0]
    logits(fast.float())
    assert "lm_head" in report.moved


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_accelerated_and_independent(models, duplicate, randomize, monkeypatch):
    fast, stock = models
    twin = duplicate(fast)
    randomize(fast, seed=5)
    calls = [experts_calls(monkeypatch), calls_of(monkeypatch, hal.Attention)]
    assert_same(twin, stock)
    assert all(calls)
    assert_same(fast, randomize(stock, seed=5))


def test_accelerating_twice_and_restoring(models):
    fast, stock = models
    report = accelerate(fast, "reference")
    assert {entry.support.kernel for entry in report.moved.values()} == {"reference"}
    assert_same(fast, stock)
    restore(fast)
    assert torch.equal(logits(fast), logits(stock))
    assert [set(vars(module)) for module in fast.modules()] == [set(vars(module)) for module in stock.modules()]
    assert {type(parameter) for parameter in fast.parameters()} == {nn.Parameter}
    assert not report.moved


def test_tied_weights_stay_tied_through_a_resize(tiny_model):
    models = tiny_model("granitemoe"), tiny_model("granitemoe")
    accelerate(models[0])
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(70, mean_resizing=False)
        assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(*models)


def test_hooks_and_recorded_outputs_still_work(tiny_model):
    results = []
    for fast in (True, False):
        model, seen = tiny_model("qwen3_moe"), []
        model.model.layers[0].mlp.experts.register_forward_hook(lambda module, args, out: 2 * out)
        model.model.norm.register_forward_pre_hook(lambda module, args, seen=seen: seen.append(args[0]))
        if fast:
            accelerate(model)
        with torch.no_grad():
            out = model(IDS, output_hidden_states=True, output_router_logits=True, output_attentions=True)
        results.append([seen, out.logits, out.hidden_states, out.router_logits, out.attentions])
    torch.testing.assert_close(*results, rtol=2e-4, atol=2e-4)


def test_training_gets_transformers_own_gradients(models):
    for model in models:
        model.train()(IDS, labels=IDS).loss.backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models), rtol=0, atol=0)


def assert_same_gradients(*models):
    for model in models:
        model(IDS, labels=IDS).loss.backward()
    ours, theirs = ({name: p.grad for name, p in model.named_parameters()} for model in models)
    assert any(gradient is not None and gradient.any() for gradient in theirs.values())
    torch.testing.assert_close(ours, theirs, rtol=2e-4, atol=2e-4)


def test_eval_mode_runs_on_hal_and_has_transformers_gradients(models, monkeypatch):
    calls = calls_of(monkeypatch, hal.Experts)
    assert_same_gradients(*models)
    assert calls


def test_eval_mode_has_transformers_second_derivatives(tiny_model):
    results, models = [], [tiny_model("granitemoe") for _ in range(2)]
    accelerate(models[0])
    for model in models:
        (slope,) = torch.autograd.grad(model(IDS).logits.mean(), model.lm_head.weight, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), list(model.parameters())))
    torch.testing.assert_close(*results, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "training"),
    [
        ("granitemoe", False),
        ("deepseek_v3", True),
        *(pytest.param(*case, marks=pytest.mark.extended) for case in [("granitemoe", True), ("deepseek_v3", False)]),
    ],
)
def test_training_after_peft_wraps_the_model(tiny_model, family, training):
    peft = pytest.importorskip("peft")
    fast, stock = tiny_model(family), tiny_model(family)
    accelerate(fast)
    logits(fast)
    wrapped = []
    for model in (fast, stock):
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "kv_b_proj", "o_proj"], init_lora_weights=False)
        wrapped.append(peft.get_peft_model(model, lora))  # which leaves the model's own modules in eval mode
        if training:
            wrapped[-1].train()
    assert_same_gradients(*wrapped)
    for model in wrapped:
        torch.optim.SGD(model.parameters(), lr=1).step()
    assert_same(*(model.eval() for model in wrapped))
    assert_same(*(model.merge_and_unload() for model in wrapped))


def test_a_mixer_is_not_captured(tiny_model):
    model = tiny_model("qwen3_next")
    report = accelerate(model)
    with torch.no_grad(), capturing():
        model.model.layers[0].linear_attn(torch.ones(1, 2, 32))
    assert "graph is being captured" in report.kept["model.layers.0.linear_attn"].reasons[0]


@pytest.mark.extended
@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_compiled_attention_keeps_no_memory_where_the_compiler_makes_graphs(tiny_model, device_type):
    """CUDA graphs refuse an op that keeps tensors between calls. Here only the device's name is CUDA's."""
    stock, fast, targets = tiny_model("mixtral"), tiny_model("mixtral"), set()
    accelerate(fast)
    for layer in fast.model.layers:
        layer.self_attn._hal.device_type = device_type

    def note_targets(graph, inputs):
        targets.update(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    assert_same(torch.compile(fast, backend=note_targets, fullgraph=True), stock)
    assert "hal_transformers.forward.default" in targets
    assert ("hal_transformers.attend.default" in targets) == (device_type == "cpu")


@pytest.mark.parametrize("made_in_inference_mode", [False, True])
def test_inference_mode_mixes_with_no_grad(tiny_model, made_in_inference_mode):
    stock = tiny_model("gpt_oss")
    with torch.inference_mode(made_in_inference_mode):
        fast = tiny_model("gpt_oss")
    with torch.inference_mode():
        accelerate(fast)
        assert_same(fast, stock)
    assert_same(fast, stock)
    torch.testing.assert_close(fast.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_autocast_is_left_to_transformers(models):
    with torch.autocast("cpu"):
        assert torch.equal(*map(logits, models))


def test_threads_share_a_model(models):
    fast, stock = models
    lengths = [2, 9, 5, 7] * 3
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda n: fast(IDS[:, :n]).logits), lengths))
    torch.testing.assert_close(results, [logits(stock)[:, :n] for n in lengths], rtol=2e-4, atol=2e-4)


@torch.no_grad()
def test_a_mask_refilled_in_place_is_read_again(tiny_model):
    stock, fast = tiny_model("qwen3_moe", attention="sdpa"), tiny_model("qwen3_moe", attention="sdpa")
    accelerate(fast)
    mask = torch.ones(2, 1, 9, 9, dtype=torch.bool)
    for refill in (torch.Tensor.tril_, lambda mask: mask.triu_(-2)):
        refill(mask)
        torch.testing.assert_close(fast(IDS, mask).logits, stock(IDS, mask).logits, rtol=2e-4, atol=2e-4)


@pytest.mark.slow
def test_compiled_whole_and_still_following_its_weights(tiny_model, randomize, monkeypatch):
    stock, fast = tiny_model("gpt_oss"), tiny_model("gpt_oss")
    accelerate(fast)
    compiled = torch.compile(fast, backend="aot_eager", fullgraph=True)
    assert_same(compiled, stock)
    calls = [calls_of(monkeypatch, op) for op in (hal.Experts, hal.Attention, hal.Linear, hal.Norm)]
    randomize(fast, seed=3)
    assert_same(compiled, randomize(stock, seed=3))
    assert all(calls)

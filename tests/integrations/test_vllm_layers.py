"""vLLM's own layers with the plugin, in situations that its CPU engine does not reach. `make test-vllm` runs these."""

import gc
import importlib.util

import pytest
import torch

pytest.importorskip("vllm", reason="needs vLLM: run `make test-vllm`")

import psutil
from torch.multiprocessing.reductions import StorageWeakRef
from vllm.config import CacheConfig, ModelConfig, SchedulerConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory, init_distributed_environment, initialize_model_parallel
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.mla import MLAModules, MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config
from vllm.model_executor.model_loader import reload
from vllm.platforms import PlatformEnum, current_platform
from vllm.v1.attention import selector
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.worker.utils import clear_layer_kv_caches

import hal
from hal.core.graph.state import capturing
from hal.integrations.vllm import _registration, _serving
from hal.integrations.vllm._steps import batch_of
from hal_backends.cpu import _plugin

pytestmark = pytest.mark.extended
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def model_config(tmp_path_factory, tiny_model):
    """Registers the plugin, and starts vLLM's groups."""
    folder = tmp_path_factory.mktemp("layers")
    tiny_model("qwen3_moe", head_dim=32).save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("VLLM_HOST_IP", "127.0.0.1")
        _registration.register_parts(list(_registration._REGISTER), by_name=True)
        selector._cached_get_attn_backend.cache_clear()
        with set_current_vllm_config(VllmConfig()):
            init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
            initialize_model_parallel()
        yield ModelConfig(str(folder), dtype="float32", skip_tokenizer_init=True, max_model_len=48, enforce_eager=True)
        cleanup_dist_env_and_memory()
    op_registry_oot.clear()
    quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG.clear()
    _registration.registered.clear()
    AttentionBackendEnum.CPU_ATTN.clear_override()


@pytest.fixture(autouse=True)
def config(model_config):
    """Of an engine with steps of 48 tokens."""
    scheduler = SchedulerConfig(max_model_len=48, max_num_batched_tokens=48, max_num_seqs=2, is_encoder_decoder=False)
    config = VllmConfig(model_config=model_config, scheduler_config=scheduler, cache_config=CacheConfig(block_size=32))
    with set_current_vllm_config(config), torch.no_grad():
        yield config


@pytest.fixture
def log(monkeypatch):
    lines = []
    for level in ("info_once", "warning_once"):
        monkeypatch.setattr(_registration.logger, level, lambda text, *values, **_: lines.append(text % values))
    return lines


def load_experts(layer, size, seed):
    """Through vLLM's loader, which leaves any padding as it was."""
    generator = torch.Generator().manual_seed(seed)
    w13, w2 = (0.3 * torch.randn(4, rows, size, generator=generator) for rows in (2 * size, size))
    for expert in range(4):
        for shard, weight in zip(("w1", "w3", "w2"), (*w13[expert].chunk(2), w2[expert]), strict=True):
            name = "w2_weight" if shard == "w2" else "w13_weight"
            getattr(layer, name).weight_loader(getattr(layer, name), weight, name, shard, expert)
    return w13, w2


@pytest.fixture
def moe():
    def make(size=32, **options):
        layer = FusedMoEFactory(4, 2, size, size, params_dtype=torch.float32, prefix="mlp", **options).routed_experts
        reload.record_metadata_for_reloading(layer)
        for weight in (layer.w13_weight, layer.w2_weight):
            weight.data.fill_(torch.nan)  # as `torch.empty` may leave it
        weights = load_experts(layer, size, seed=0)
        layer.quant_method.process_weights_after_loading(layer)
        return layer, *weights

    return make


def assert_computes(layer, w13, w2, activate):
    generator = torch.Generator().manual_seed(1)
    x, weights = torch.randn(3, w2.shape[1], generator=generator), torch.rand(3, 2, generator=generator)
    ids = torch.tensor([[0, 3], [2, 1], [3, 2]], dtype=torch.int32)
    inner = activate(torch.einsum("tkih,th->tki", w13[ids], x))
    expected = torch.einsum("tkhi,tki,tk->th", w2[ids], inner, weights)
    torch.testing.assert_close(layer.forward_modular(x, weights, ids), expected, rtol=1e-4, atol=1e-4)


def gated(function, limit=torch.inf):
    return lambda both: function(both.chunk(2, -1)[0].clamp(max=limit), both.chunk(2, -1)[1].clamp(-limit, limit))


SWIGLU = lambda gate, up: gate * gate.sigmoid() * up  # noqa: E731


@pytest.mark.parametrize(
    ("options", "activate"),
    [
        ({"size": 21}, gated(SWIGLU)),
        ({"swiglu_limit": 1.0}, gated(SWIGLU, 1.0)),
        ({"activation": "gelu"}, gated(lambda gate, up: torch.nn.functional.gelu(gate) * up)),
        (
            {"activation": "swigluoai_uninterleave", "swiglu_limit": 2.0, "swiglu_alpha": 1.5, "swiglu_beta": 1.0},
            gated(lambda gate, up: gate * (1.5 * gate).sigmoid() * (up + 1), 2.0),
        ),
    ],
)
def test_activations_and_sizes_that_vllm_itself_may_lack(moe, options, activate):
    layer, w13, w2 = moe(**options)
    assert layer.quant_method.experts.served.op.spec.max_tokens == 48
    assert_computes(layer, w13, w2, activate)


def test_a_layer_that_the_backend_declines_goes_to_vllm_with_the_reason(moe, monkeypatch, log):
    refusal = hal.Support(op="experts", reasons=("hidden_size is 32; supported: 128",))
    monkeypatch.setattr(hal.Backend, "supports", lambda self, spec: refusal)
    layer, *_ = moe()
    assert layer.quant_method.experts is None
    assert layer.quant_method.moe_kernel is not None
    assert "keeps vLLM's own path: hidden_size is 32; supported: 128" in log[-1]


def test_a_layer_that_neither_can_run_gets_vllm_s_error(moe, log):
    with pytest.raises(NotImplementedError):
        moe(activation="swiglustep")
    assert "hal has no activation swiglustep" in log[-1]


def test_experts_are_not_padded_for_a_kernel_that_will_not_run(moe, monkeypatch):
    """On Blackwell, vLLM chooses TRTLLM and rounds the intermediate size up to 128."""
    choice = UnquantizedMoeBackend.FLASHINFER_TRTLLM, None
    monkeypatch.setattr(unquantized_fused_moe_method, "select_unquantized_moe_backend", lambda **_: choice)
    layer, w13, w2 = moe(size=48)
    assert_computes(layer, w13, w2, gated(SWIGLU))
    assert layer.w2_weight.shape == w2.shape


def addresses(op):
    return {name: tensor.data_ptr() for name, tensor in op.weights().items()}


def reload_experts(layer, config):
    reload.initialize_layerwise_reload(layer)
    weights = load_experts(layer, 32, seed=5)
    reload.finalize_layerwise_reload(layer, config.model_config)
    return weights


@pytest.mark.parametrize("activation", ["silu", "swigluoai"])
@pytest.mark.parametrize("has_graphs", [False, True])
def test_a_reload_fills_the_experts_first_memory(moe, config, activation, has_graphs):
    layer, *_ = moe(activation=activation)
    served = layer.quant_method.experts.served
    served.engine.replays_graphs = has_graphs
    first_op, before = served.op, addresses(served.op)
    w13, w2 = reload_experts(layer, config)
    assert addresses(served.op) == before
    assert served.op is first_op or not has_graphs
    held = {tensor.data_ptr(): tensor.nbytes for tensor in (*layer.parameters(), *served.op.weights().values())}
    assert sum(held.values()) == w13.nbytes + w2.nbytes
    if activation == "silu":
        assert_computes(layer, w13, w2, gated(SWIGLU))
    else:
        gpt_oss = gated(lambda gate, up: gate * (1.702 * gate).sigmoid() * (up + 1), 7.0)
        assert_computes(layer, torch.cat([w13[:, 0::2], w13[:, 1::2]], 1), w2, gpt_oss)


def test_a_reload_fills_a_linear_s_first_memory(config):
    layer = ReplicatedLinear(8, 4, bias=False, return_bias=False)
    reload.record_metadata_for_reloading(layer)
    layer.quant_method.process_weights_after_loading(layer)
    weight, x = torch.randn(4, 8), torch.randn(3, 8)
    reload.initialize_layerwise_reload(layer)
    layer.weight.weight_loader(layer.weight, weight)
    reload.finalize_layerwise_reload(layer, config.model_config)
    assert addresses(layer.quant_method.served.op) == {"weight": layer.weight.data_ptr()}
    torch.testing.assert_close(layer(x), x @ weight.T)


def test_a_kernel_that_packs_its_weights_is_reloaded_only_without_graphs(moe, config, monkeypatch):
    build = hal.Backend.build
    packing = lambda self, spec, **tensors: build(self, spec, **{n: t.clone() for n, t in tensors.items()})  # noqa: E731
    monkeypatch.setattr(hal.Backend, "build", packing)
    layer, *_ = moe()
    assert_computes(layer, *reload_experts(layer, config), gated(SWIGLU))
    assert layer.w13_weight.numel() == layer.w2_weight.numel() == 0
    layer.quant_method.experts.served.engine.replays_graphs = True
    with pytest.raises(hal.Unsupported, match="cannot be reloaded, as captured graphs read the copy"):
        reload_experts(layer, config)


def test_no_child_of_a_trial_is_left_for_vllm_to_measure(moe, monkeypatch, tmp_path):
    monkeypatch.setenv("HAL_TRIAL", "1")
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(_plugin, "_RUN_ON_HARDWARE", set())
    monkeypatch.setattr(_serving, "_backend_on", _serving._backend_on.__wrapped__)
    before = set(psutil.Process().children())
    layer, *_ = moe()
    assert layer.quant_method.experts.served.op.support.verified
    assert list(tmp_path.glob("trials/*.json"))
    assert set(psutil.Process().children()) <= before


def attention(config, **options):
    layer = Attention(4, 32, 0.2, 2, cache_config=config.cache_config, prefix="attn", **options)
    layer.process_weights_after_loading(torch.float32)
    return layer


def test_a_reload_fills_the_float32_sinks_that_a_graph_reads(config):
    sinks = torch.nn.Parameter(torch.zeros(4, dtype=torch.bfloat16))
    layer = attention(config, sinks=sinks)
    layer.impl.served.engine.replays_graphs = True
    op = layer.impl.served.op
    sinks.fill_(2)
    layer.process_weights_after_loading(torch.float32)
    assert layer.impl.served.op is op
    assert op._kernel.tensors["sinks"].tolist() == [2] * 4


def builder_for(backend, config, block_size=32):
    spec = FullAttentionSpec(block_size=block_size, num_kv_heads=2, head_size=32, dtype=torch.float32)
    return backend.get_builder_cls()(spec, ["attn"], config, CPU)


def first_step(queries, max_seq_len, table, slots):
    """Of sequences that have no earlier tokens."""
    starts = torch.tensor([0, *queries]).cumsum(0).int()
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=starts.diff(),
        num_reqs=len(queries),
        num_actual_tokens=sum(queries),
        max_query_len=max(queries),
        max_seq_len=max_seq_len,
        block_table_tensor=table,
        slot_mapping=slots,
    )


def decode_step(max_seq_len):
    """Of two sequences, with one token each."""
    return first_step([1, 1], max_seq_len, torch.tensor([[0, 2], [1, 3]], dtype=torch.int32), torch.tensor([0, 32]))


@pytest.fixture
def for_gpus(monkeypatch):
    """The plugin's attention as it is on a GPU, where it extends vLLM's Triton backend."""
    spec = importlib.util.find_spec("hal.integrations.vllm._attention")
    module = importlib.util.module_from_spec(spec)
    AttentionBackendEnum.TRITON_ATTN.get_class()
    with monkeypatch.context() as patch:
        patch.setattr(type(current_platform), "_enum", PlatformEnum.CUDA)
        spec.loader.exec_module(module)
    return module


def test_a_captured_decode_step_is_known_to_be_one(config, for_gpus):
    layer = attention(config, attn_backend=for_gpus.HalAttentionBackend)
    builder = builder_for(layer.attn_backend, config)
    assert builder.get_cudagraph_support(config, builder.kv_cache_spec) is AttentionCGSupport.UNIFORM_BATCH
    metadata = builder.build_for_cudagraph_capture(decode_step(max_seq_len=48))
    warm_up = batch_of(metadata, 32, False)
    with capturing():
        batch = batch_of(metadata, 32, False)
    assert batch is not warm_up
    assert (batch.decode_only, batch.max_query_len, batch.max_kv_len) == (True, 1, 48)


def test_a_layer_that_needs_triton_by_name_gets_it(config, for_gpus, log):
    layer = attention(config, attn_backend=for_gpus.HalAttentionBackend, chunk_lookback=1)
    assert layer.impl.served is None
    assert "it takes chunk_lookback" in log[-1]


def test_r_swa_keeps_vllm_s_own_path(config, for_gpus, monkeypatch, log):
    monkeypatch.setattr(config.model_config.model_arch_config, "rswa_window", 8)
    assert attention(config, attn_backend=for_gpus.HalAttentionBackend).impl.served is None
    assert "R-SWA" in log[-1]


def test_the_cache_that_vllm_profiles_with_is_freed(config):
    layer = attention(config)
    layer.kv_cache = torch.zeros(4, 2, 32, 64)
    memory, step = StorageWeakRef(layer.kv_cache.untyped_storage()), decode_step(max_seq_len=768)
    q, k, v = torch.randn(2, 4, 32), torch.randn(2, 2, 32), torch.randn(2, 2, 32)
    layer.impl.do_kv_cache_update(layer, k, v, layer.kv_cache, step.slot_mapping)
    metadata = builder_for(layer.attn_backend, config).build(0, step)
    out = layer.impl.forward(layer, q, k, v, layer.kv_cache, metadata, torch.empty_like(q))
    torch.testing.assert_close(out, v.repeat_interleave(2, 1))
    clear_layer_kv_caches([layer])
    gc.collect()
    assert memory.expired()


def test_a_block_size_that_vllm_settles_late_is_built_for_before_any_step(config):
    layer = attention(config)
    builder_for(layer.attn_backend, config, block_size=96)
    assert layer.impl.served.op.spec.block_size == 96


def test_a_late_block_size_that_the_backend_declines_goes_to_vllm(config, monkeypatch, log):
    layer = attention(config)
    refusal = hal.Support(op="attention", reasons=("block_size is 96; supported: 32",))
    monkeypatch.setattr(hal.Backend, "supports", lambda self, spec: refusal)
    builder_for(layer.attn_backend, config, block_size=96)
    assert layer.impl.served is None
    assert "keeps vLLM's own path: block_size is 96" in log[-1]


def latent(config, wrapper=MultiHeadLatentAttentionWrapper):
    up = ReplicatedLinear(16, 4 * 16, bias=False)
    modules = MLAModules(None, up, *[None] * 8, is_sparse=False, topk_indices_buffer=None)
    return wrapper(32, 4, 0.2, 8, 8, 8, None, 16, modules, config.cache_config, prefix="mla").mla_attn


@pytest.mark.parametrize("is_asked", [False, True])
def test_batch_invariance_is_left_to_vllm_where_a_kernel_lacks_it(config, monkeypatch, log, is_asked):
    monkeypatch.setattr(_serving.envs, "VLLM_BATCH_INVARIANT", is_asked)
    assert attention(config).impl.served is not None
    assert (type(latent(config)).__name__ == "MLAAttention") == is_asked
    assert ("is not batch-invariant" in log[-1]) == is_asked


def test_custom_is_not_asked_for_latent_attention(config, for_gpus, monkeypatch):
    asked, choose = [], selector._cached_get_attn_backend
    monkeypatch.setattr(selector, "_cached_get_attn_backend", lambda **k: asked.append(k["backend"]) or choose(**k))
    config.attention_config.backend = AttentionBackendEnum.CUSTOM
    latent(config, for_gpus.StockLatentWrapper)
    attention(config)
    assert asked == [None, AttentionBackendEnum.CUSTOM]


def test_a_format_that_the_backend_lacks_goes_to_vllm(monkeypatch, log):
    refusal = hal.Support(op="experts", reasons=("quant is mxfp4; supported: None",))
    monkeypatch.setattr(hal.Backend, "supports", lambda self, spec: refusal)
    monkeypatch.setattr(Mxfp4Config, "_make_moe_method", lambda self, moe: "vLLM's method")
    layer = FusedMoEFactory(4, 2, 32, 32, params_dtype=torch.float32, prefix="mlp").routed_experts
    assert quantization.get_quantization_config("mxfp4")().get_quant_method(layer, "mlp") == "vLLM's method"
    assert "keeps vLLM's own path: quant is mxfp4" in log[-1]


def test_a_float_layer_that_the_config_calls_quantised_is_refused():
    fp8 = quantization.get_quantization_config("fp8")(weight_block_size=[128, 128])
    layer = ReplicatedLinear(128, 4, bias=False, quant_config=fp8, prefix="mlp.gate")
    layer.weight.weight_loader(layer.weight, torch.randn(4, 128))
    with pytest.raises(hal.InvalidInput, match=r"no weight_scale_inv for mlp\.gate"):
        layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.parametrize(
    ("queries", "longest", "on_hal"),
    [([60], 60, False), ([256], 256, True), ([4, 1], 768, True), ([4, 1], 767, False)],
)
def test_a_short_prompt_is_left_to_vllm(config, queries, longest, on_hal):
    config.scheduler_config.max_num_batched_tokens = 256
    layer, tokens = attention(config), sum(queries)
    table = torch.arange(8 * len(queries)).int().view(-1, 8)
    slots = torch.cat([256 * index + torch.arange(count) for index, count in enumerate(queries)])
    step = first_step(queries, longest, table, slots)
    metadata, cache = builder_for(layer.attn_backend, config).build(0, step), torch.zeros(16, 2, 32, 64)
    q, k, v = torch.randn(tokens, 4, 32), torch.randn(tokens, 2, 32), torch.randn(tokens, 2, 32)
    layer.impl.do_kv_cache_update(layer, k, v, cache, slots)
    out = layer.impl.forward(layer, q, k, v, cache, metadata, torch.empty_like(q))
    first = [each[: queries[0]].transpose(0, 1) for each in (out, q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *first[1:], is_causal=True, scale=layer.impl.scale, enable_gqa=True
    )
    torch.testing.assert_close(first[0], expected, atol=1e-3, rtol=1e-3)
    assert hasattr(metadata, "hal_batch") == on_hal


@pytest.mark.parametrize(
    ("layout", "longest", "on_hal"), [("key_transposed", 767, False), ("key_transposed", 768, True), (None, 767, True)]
)
def test_decode_over_few_keys_is_left_to_vllm_if_it_reads_the_same_cache(config, monkeypatch, layout, longest, on_hal):
    layer = attention(config)
    if layout is None:
        monkeypatch.setattr(
            layer.impl, "_wrap", lambda cache: layer.impl.served.op.wrap_cache(*cache.transpose(1, 2).chunk(2, -1))
        )
    step, cache = decode_step(max_seq_len=longest), torch.zeros(4, 2, 32, 64)
    metadata = builder_for(layer.attn_backend, config).build(0, step)
    q, k, v = torch.randn(2, 4, 32), torch.randn(2, 2, 32), torch.randn(2, 2, 32)
    layer.impl.do_kv_cache_update(layer, k, v, cache, torch.tensor([0, 32]))
    out = layer.impl.forward(layer, q, k, v, cache, metadata, torch.empty_like(q))
    torch.testing.assert_close(out, v.repeat_interleave(2, 1))
    assert hasattr(metadata, "hal_batch") == on_hal

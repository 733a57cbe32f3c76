import sys

import pytest
import torch
from vendor_cases import assert_right, build, specs

import hal
from hal.testing import compare_samples, run_sample
from hal_backends.ascend import _stand_in


def decode(kv_lens, **options):
    return hal.Batch.create([1] * len(kv_lens), kv_lens, [[i] for i in range(len(kv_lens))], 128, **options)


@pytest.fixture
def averaging(emulated):
    """Attention whose result is the mean of 0 .. kv_len - 1, as (backend, step)."""
    backend = emulated("ascend", strict=True)
    op = backend.build(hal.AttentionSpec(1, 1, 64, "float16"))
    cache = op.new_cache(2)
    cache.v[:] = torch.arange(128)[:, None, None]
    return backend, lambda batch: op(torch.zeros(batch.num_tokens, 1, 64).half(), cache, batch)[:, 0, 0]


def test_every_replay_attends_with_its_own_lengths(averaging):
    backend, step = averaging
    runner = hal.GraphRunner(backend, lambda batch: step(batch) + step(batch), [hal.Bucket(2, 2, 1, decode_only=True)])
    for kv_lens in ([8, 2], [20], [3, 100]):
        assert runner(decode(kv_lens)).tolist() == [length - 1 for length in kv_lens]
    assert runner.captured


def test_graphs_that_would_keep_stale_lengths_are_refused(averaging, monkeypatch):
    backend, step = averaging
    first, second = decode([4]), decode([9])
    with pytest.raises(hal.CaptureError, match="several batches"):
        backend.capture(lambda: (step(first), step(second)))
    with pytest.raises(hal.InvalidInput, match="host lengths for 1 sequences"):
        backend.capture(lambda: step(first))(decode([4, 4]))
    monkeypatch.setattr(backend._plugin.runtime, "is_current_stream_capturing", lambda: True)
    with pytest.raises(hal.CaptureError, match="would freeze them"):
        step(first)


def test_launch_blocking_rules_out_graphs(averaging, monkeypatch):
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", "1")
    with pytest.raises(hal.CaptureError, match="ASCEND_LAUNCH_BLOCKING"):
        averaging[0].capture(lambda: None)


def test_batches_past_the_ops_limits_are_refused(emulated):
    op = emulated("ascend").build(hal.AttentionSpec(1, 1, 64, "float16"))
    cache, q = op.new_cache(1), torch.zeros(1, 1, 64).half()
    with pytest.raises(hal.InvalidInput, match="262145 keys"):
        op(q, cache, hal.Batch.create([1], [262145], [[0] * 2049], 128))
    with pytest.raises(hal.InvalidInput, match="4097 sequences"):
        op(q, cache, hal.Batch.create([1] + [0] * 4096, [1] + [0] * 4096, [[0]] * 4097, 128))


@pytest.mark.parametrize(
    ("kernel", "function", "expected"),
    [("routing_v1", "npu_moe_init_routing", 48), ("routing_v2", "npu_moe_init_routing_v2", -1)],
)
def test_active_num_does_not_follow_the_token_count(emulated, kernel, function, expected):
    backend, seen = emulated("ascend"), []
    sort = getattr(backend._plugin.sdk, function)

    def watched(*args, **kwargs):
        seen.append(kwargs.get("active_num", args[-1]))
        return sort(*args, **kwargs)

    setattr(backend._plugin.sdk, function, watched)
    op = build(backend.with_kernel(kernel), specs()["experts"])
    for tokens in (2, 9, 48):
        run_sample(op, tokens)
    assert seen == [expected] * 3


def test_each_chip_has_its_own_experts():
    kernels = {
        chip: [claims.name for claims in known.kernels if claims.op == "experts" and claims.native]
        for chip, known in hal.known_capabilities("ascend").items()
    }
    assert kernels == {
        "a2": ["routing_v2", "routing_v2_w8a8", "routing_v2_int4", "routing_v1"],
        "a3": ["routing_v2", "routing_v2_w8a8", "routing_v2_int4"],
        "950": ["routing_v2", "routing_v2_fp8", "routing_v2_fp8_row", "routing_v2_mxfp4", "routing_v2_int4"],
        "310p": ["argsort", "argsort_w8a8"],
    }


def test_int8_weights_are_tiled_once(emulated):
    op, calls = build(emulated("ascend", strict=True), specs()["w8a8 experts"]), _stand_in.installed().calls
    run_sample(op, 3)
    assert calls["npu_format_cast"] == 2


def test_layers_share_one_rope_table(emulated):
    backend = emulated("ascend", strict=True)
    first, second = (build(backend, specs()["rope"]) for _ in range(2))
    assert first._kernel._table is second._kernel._table


@pytest.mark.parametrize("chip", ["910", "310b"])
def test_other_chips_are_refused(emulated, chip):
    with pytest.raises(hal.BackendUnavailable, match="supported: A2, A3, 950 and 310P"):
        emulated("ascend", chip=chip)


def test_the_newest_a3_is_known(emulated, monkeypatch):
    plugin = emulated("ascend")._plugin
    monkeypatch.setattr(plugin.runtime, "get_soc_version", lambda: 256)
    assert plugin._describe(sys.modules["torch_npu"], "cpu").chip == "a3"


@pytest.mark.parametrize(("version", "scatters"), [("2.8.0", False), ("2.9.0", False), ("2.9.0.post2", True)])
def test_attention_stays_native_where_the_scatter_has_no_cache_mode(emulated, version, scatters):
    backend, reference = emulated("ascend", strict=True, version=version), hal.get_backend("reference")
    for label, kernel in [("attention", "fused_infer_attention"), ("mrope", "mrope" if scatters else "rotary_mul")]:
        op = build(backend, specs()[label])
        assert op.support.kernel == kernel
        assert compare_samples(op.spec, run_sample(op, 7), run_sample(build(reference, op.spec), 7)) is None
    assert bool(_stand_in.installed().calls["npu_scatter_pa_kv_cache"]) == scatters
    assert ("has no cache_mode" in backend.capabilities.target.gaps.get("qkv", "")) != scatters


@pytest.mark.parametrize("version", ["2.8.0", "2.9.0"])
@pytest.mark.parametrize("label", ["experts", "latent"])
def test_older_wheels_keep_experts_and_latent_attention(emulated, version, label):
    backend = emulated("ascend", strict=True, version=version)
    assert_right(backend, build(backend, specs()[label]))


def test_tiled_int8_weights_need_their_multiples():
    a2 = hal.known_capabilities("ascend")["a2"]

    def is_native(spec_type, *sizes):
        return a2.supports(spec_type(*sizes, "bfloat16", quant="w8a8")).native

    assert [is_native(hal.LinearSpec, *sizes) for sizes in [(48, 32), (40, 32), (48, 48)]] == [True, False, False]
    assert [is_native(hal.ExpertsSpec, 4, 2, hidden, 64) for hidden in (96, 80)] == [True, False]


@pytest.mark.parametrize("chip", ["310p", "a2"])
def test_only_310p_has_its_compiler_turned_off(emulated, monkeypatch, chip):
    plugin, modes = emulated("ascend", chip=chip)._plugin, []
    monkeypatch.setattr(plugin.runtime, "set_compile_mode", lambda jit_compile: modes.append(jit_compile))
    plugin._describe(sys.modules["torch_npu"], "cpu")
    assert modes == ([False] if chip == "310p" else [])


def test_310p_is_offered_only_what_its_ops_take():
    chip = hal.known_capabilities("ascend")["310p"]

    def kernel(head_dim, pairing):
        attention = hal.AttentionSpec(4, 2, head_dim, "float16")
        return chip.supports(hal.QKVSpec(attention, 32, rope=hal.RopeSpec(pairing=pairing), projected=True)).kernel

    assert [kernel(128, "half"), kernel(96, "half"), kernel(128, "adjacent")] == ["apply_rotary", *["portable"] * 2]
    assert [chip.supports(hal.NormSpec(size, "float16")).native for size in (16, 15)] == [True, False]


def test_310p_unsorts_more_pairs_than_float16_can_count(emulated, monkeypatch):
    spec = hal.ExpertsSpec(4, 2, 16, 16, "float16")
    expected = run_sample(build(hal.get_backend("reference"), spec), 1500)
    op = build(emulated("ascend", chip="310p", strict=True), spec)
    monkeypatch.setattr(torch.Tensor, "argsort", lambda keys: torch.argsort(keys.half()))
    assert compare_samples(spec, run_sample(op, 1500), expected) is None

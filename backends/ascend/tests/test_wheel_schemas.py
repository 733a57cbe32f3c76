"""The stand-in's signatures, and every call that the adapter makes, held against the real torch-npu wheels.

The wheels are downloaded and read as archives. Installing one without CANN would break `import torch`.
"""

import ast
import inspect
import os
import pickle
import subprocess
import sys
import zipfile
from functools import cache, wraps
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only
from vendor_cases import build, native_cases

import hal
from hal.testing import run_sample
from hal_backends.ascend import _stand_in
from hal_backends.ascend._hccl import HcclExchange
from hal_backends.ascend._stand_in._wheels import since

pytestmark = pytest.mark.slow
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hal-test-wheels")


WITHOUT_SHAPE_FUNCTION = {"npu_format_cast", "npu_convert_weight_to_int4pack"}
# The stand-in fills in the first when it is called. The second is an older name of the same layout.
OLDER_DEFAULTS = [("npu_moe_init_routing_v2", "quant_mode", 0), ("npu_apply_rotary_pos_emb", "layout", "BSH")]
X = torch.empty(3, 8, device="meta")
PLANTED = [
    ("npu_rms_norm", (X, X[0]), {"eps": 1e-6}, None),
    ("npu_swiglu", (X,), {}, X),
    ("npu_grouped_matmul", (X, X), {}, None),
    ("npu_invented", (), {}, None),
]


@pytest.fixture(
    scope="module",
    params=[
        "2.13.0",
        "2.10.0.post4",
        *(pytest.param(older, marks=pytest.mark.extended) for older in ("2.9.0.post2", "2.9.0", "2.8.0")),
    ],
)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def wheel(version):
    pattern = f"torch_npu-{version}-*.whl"
    if not any(map(zipfile.is_zipfile, CACHE.glob(pattern))):
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "-d", CACHE]
        platform = ["--python-version=3.11", "--platform=manylinux_2_28_x86_64"]
        subprocess.run([*download, *platform, f"torch-npu=={version}"], check=True)
    return next(filter(zipfile.is_zipfile, CACHE.glob(pattern)))


@cache
def adapter_calls(version):
    """(name, args, kwargs, the stand-in's results) of the adapter's calls, with tensors reduced to their forms."""
    made, features, kernels = {}, set(), set()

    def recording(name, function):
        @wraps(function)
        def call(*args, **kwargs):
            results = function(*args, **kwargs)
            entry = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (name, args, kwargs, results))
            made[repr(entry)] = entry
            return results

        return call

    try:
        for chip in ("310p", *(["950"] if version in since("2.9.0.post2") else []), "a2"):
            backend = hal.get_backend("ascend", emulate={"chip": chip, "version": version})
            features.update(backend.capabilities.target.features)
            functions = vars(backend._plugin.sdk)
            functions.update({name: recording(name, function) for name, function in functions.items()})
            for claims, label, spec in native_cases(backend):
                # A2 and 950 share most kernels.
                if (case := (chip == "310p", claims.op, claims.name, label)) not in kernels:
                    kernels.add(case)
                    op = build(backend.with_kernel(claims.name, op=claims.op), spec)
                    run_sample(op, 7), run_sample(op, 3, decode=True), op.weights()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        spec = hal.MoESpec(hal.RouterSpec(4, 2), hal.ExpertsSpec(4, 2, 64, 64, "bfloat16"), max_tokens=4)
        HcclExchange(spec, dist.group.WORLD, backend._plugin.sdk, "a2").prepare(torch.zeros(4, dtype=torch.int64), None)
        dist.destroy_process_group()
    finally:
        _stand_in.uninstall()
    if "npu_scatter_pa_kv_cache" not in features:
        features.remove("npu_mrope")  # its kernel needs both
    assert {entry[0] for entry in made.values()} == features
    return list(made.values())


@pytest.fixture(scope="module")
def bound(version, wheel, tmp_path_factory):
    """The adapter's calls, the outcomes of those and of the planted ones, and each op's arguments."""
    # The adapter makes the same calls on the two newest wheels.
    calls = adapter_calls("2.13.0" if version == "2.10.0.post4" else version)
    folder, script = tmp_path_factory.mktemp("bound"), Path(__file__).with_name("bind_to_wheel.py")
    (folder / "calls").write_bytes(pickle.dumps(calls + PLANTED))
    subprocess.run([sys.executable, script, wheel, folder / "calls", folder / "outcomes"], check=True)
    return calls, *pickle.loads((folder / "outcomes").read_bytes())


def test_calls_bind_and_the_stand_ins_results_have_the_real_shapes(bound):
    calls, outcomes, _ = bound
    assert [outcome in ("agrees", "binds") for outcome in outcomes[len(calls) :]] == [False] * len(PLANTED)
    real = {(call[0], outcome) for call, outcome in zip(calls, outcomes, strict=False)}
    assert {(name, outcome) for name, outcome in real if outcome not in ("agrees", "binds")} == set()
    assert {name for name, outcome in real if outcome == "binds"} <= WITHOUT_SHAPE_FUNCTION


def stand_in_parameters(version):
    """By op. ATB's ops, which begin with an underscore, have no schema in this namespace."""
    try:
        functions = _stand_in.install(version=version).functions()
    finally:
        _stand_in.uninstall()
    return {
        name: [each for each in inspect.signature(function).parameters.values() if each.kind is not each.VAR_KEYWORD]
        for name, function in functions.items()
        if name.startswith("npu_")
    }


def test_the_stand_in_has_the_wheels_ops_and_arguments(version, bound):
    schemas, newest, emulated = bound[2], stand_in_parameters("2.13.0"), stand_in_parameters(version)
    assert set(emulated) == set(newest) & set(schemas)
    wrong = []
    for op, parameters in emulated.items():
        real = {name.replace("self", "input"): rest for name, *rest in schemas[op]}
        assert [each.name for each in parameters] == [each.name for each in newest[op] if each.name in real], op
        by_position = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]
        assert by_position == [name for name, (by_keyword, _) in real.items() if not by_keyword][: len(by_position)], op
        for each in parameters:
            default = None if each.default is each.empty else each.default
            if default != real[each.name][1] and (op, each.name, real[each.name][1]) not in OLDER_DEFAULTS:
                wrong.append((op, each.name, default, real[each.name][1]))
    assert wrong == []


def test_the_runtime_has_what_the_plugin_uses(wheel):
    modules = ("__init__", "_backends", "graphs", "npu_config", "utils")
    with zipfile.ZipFile(wheel) as archive:
        trees = {name: ast.parse(archive.read(f"torch_npu/npu/{name}.py")) for name in modules}

    def definition(scope, name):
        return next(node for node in scope.body if getattr(node, "name", None) == name)

    def parameters(owner, method):
        return {argument.arg for argument in definition(definition(trees["graphs"], owner), method).args.args}

    assert {"stream", "auto_dispatch_capture"} <= parameters("graph", "__init__")
    assert "cpu_update_input" in parameters("NPUGraph", "update")
    assert definition(trees["utils"], "get_cann_version")
    nodes = [*ast.walk(trees["__init__"]), *trees["_backends"].body, *trees["npu_config"].body]  # imported with *
    names = {node.name for node in nodes if isinstance(node, ast.alias | ast.FunctionDef)}
    names |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    used = "NPUGraph Stream config current_device current_stream device_count get_soc_version graph is_available"
    assert {
        *used.split(),
        "is_current_stream_capturing",
        "set_compile_mode",
        "set_device",
        "stream",
        "synchronize",
    } <= names

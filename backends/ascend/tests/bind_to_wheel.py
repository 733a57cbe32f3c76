"""Replays recorded calls on a torch-npu wheel's schemas and shape functions: WHEEL CALLS OUTCOMES.

It writes each call's outcome, and each op's arguments as (name, whether it is keyword-only, default).
It needs a process of its own, because the wheel's shape functions also replace some of torch's.
"""

import pickle
import sys
import zipfile
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import torch
import yaml
from torch.utils._pytree import tree_leaves

DTYPE_CODES = {
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}
# What these hold is the SDK's own business, or they are placeholders.
OPAQUE_RESULTS = {"npu_moe_distribute_dispatch_v2": {1, 2, 4, 5, 6}}


def registered_schemas(archive):
    """The library holds them as C strings."""
    library, schemas, at = archive.read("torch_npu/lib/libtorch_npu.so"), {}, 0
    while (at := library.find(b") -> ", at + 1)) > 0:
        text = library[library.rfind(b"\0", 0, at) + 1 : library.find(b"\0", at)]
        if text.startswith((b"npu_", b"_npu_")):
            schemas[text.partition(b"(")[0].decode()] = text.decode()
    # The generator's list has the rest, under slightly different argument names.
    listed = archive.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    for entry in yaml.load(listed, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["custom"]:
        schemas.setdefault(entry["func"].partition("(")[0], entry["func"])
    return [schema for schema in schemas.values() if "Dimname" not in schema]


def load_shape_functions(archive):
    def stub(name, **members):
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)

    stub("torch_npu.utils._error_code", ErrCode=MagicMock(), ops_error=lambda code: "")
    stub("torch_npu.npu.utils", get_cann_version=lambda *_, **__: "9.1.0", _is_gte_cann_version=lambda *_, **__: True)
    stub("torch_npu", npu=SimpleNamespace(utils=sys.modules["torch_npu.npu.utils"]), **DTYPE_CODES)
    stub("torch_npu.npu._backends", get_soc_version=lambda: 220)
    path, namespace = "torch_npu/op_plugin/meta/_meta_registrations.py", {"__name__": "shape_functions"}
    exec(compile(archive.read(path), path, "exec"), namespace)
    return namespace


def outcome(name, args, kwargs, emulated):
    try:
        real = getattr(torch.ops.npu, name)(*args, **kwargs)
    except Exception as error:
        # The dispatcher looks for a kernel only once the arguments have bound.
        lacks_shape_function = isinstance(error, NotImplementedError) and "Meta" in str(error)
        return "binds" if lacks_shape_function else repr(error)[:300]
    forms = [
        [(leaf.dtype, *leaf.shape) if torch.is_tensor(leaf) else leaf for leaf in tree_leaves(results)]
        for results in (real, emulated)
    ]
    differing = {i for i, pair in enumerate(zip(*forms, strict=False)) if pair[0] != pair[1]}
    if len(forms[0]) != len(forms[1]) or differing - OPAQUE_RESULTS.get(name, set()):
        return f"the wheel gives {forms[0]}, and the stand-in {forms[1]}"
    return "agrees"


wheel, calls, outcomes = map(Path, sys.argv[1:])
operators = torch.library.Library("npu", "DEF")
with zipfile.ZipFile(wheel) as opened:
    schemas = registered_schemas(opened)
    for found in schemas:
        operators.define(found)
    keep_alive = load_shape_functions(opened)
arguments = {
    schema.name: [(each.name, each.kwarg_only, each.default_value) for each in schema.arguments]
    for schema in map(torch._C.parse_schema, schemas)
    if not schema.overload_name
}
outcomes.write_bytes(pickle.dumps(([outcome(*call) for call in pickle.loads(calls.read_bytes())], arguments)))

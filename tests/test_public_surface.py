"""What outside programs may rely on. `python tests/test_public_surface.py` appends what is new to the snapshot."""

import ast
import dataclasses
import hashlib
import importlib
import inspect
import itertools
import re
from pathlib import Path

import pydantic
import pytest
import typer

import hal
from hal.cli import app
from hal.vendor import all_options

ROOT = Path(__file__).parents[1]
SNAPSHOT = Path(__file__).with_name("public_surface.txt")
MODULES = ["hal", "hal.vendor", "hal.portable", "hal.testing", "hal.models", "hal.integrations.transformers"]
MODULES += ["hal.models.testing", "hal_conformance"]
# The snapshot opens with the surface of version 0.1.0.
RELEASED_LINES, RELEASED_DIGEST = 665, "4bab4faf9cf2e897"


def parameters(function):
    """Names, kinds and defaults. Annotations print differently from one Python to the next."""
    signature = inspect.signature(function)
    public = [each for name, each in signature.parameters.items() if name != "self" and not name.startswith("_")]
    bare = [each.replace(annotation=each.empty) for each in public]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    return re.sub(r" at 0x\w+", "", text).replace("<factory>", "...")


def constructor(cls):
    """Its parameters. A model's optional fields have lines of their own."""
    if issubclass(cls, pydantic.BaseModel):
        required = [name for name, field in cls.model_fields.items() if field.is_required()]
        by_keyword = required and cls.__init__ is pydantic.BaseModel.__init__
        return f"({', '.join(['*', *required] if by_keyword else required)})"
    has_own = inspect.isfunction(cls.__init__) or inspect.isfunction(cls.__new__)
    return parameters(cls) if has_own and not issubclass(cls, hal.Op) else ""  # only `build` makes an op


def members(cls, inherited):
    if issubclass(cls, pydantic.BaseModel):
        for name, field in cls.model_fields.items():
            yield name if field.is_required() else f"{name} = {field.get_default(call_default_factory=True)!r}"
    elif dataclasses.is_dataclass(cls):
        yield from (field.name for field in dataclasses.fields(cls) if not field.name.startswith("_"))
    owners = [base for base in cls.__mro__ if base.__module__.startswith("hal")] if inherited else [cls]
    for name in {name for owner in owners for name in vars(owner)}:
        if (name.startswith("_") and name != "__call__") or name.startswith("model_"):
            continue
        value = inspect.getattr_static(cls, name)
        if inspect.isfunction(getattr(value, "__func__", value)):
            yield name + parameters(getattr(cls, name))
        elif name not in getattr(cls, "__dataclass_fields__", ()):
            yield name


def options(path, spec_type):
    """Released plugins claim whatever `all_options` gives, so a revision must not grow with the specs."""
    yield from (f"all_options({path}) {trait}: {limit}" for trait, limit in all_options(spec_type).items())
    for trait, option in spec_type.options.items():
        for value in option.choices or ["any"]:
            if (revision := option.revision_of(value)) > 1:
                yield f"all_options({path}, revision={revision}) {trait}: {value}"


def surface(inherited=False):
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + parameters(value) if inspect.isfunction(value) else path
            if isinstance(value, type) and value.__module__.startswith("hal"):
                yield path + constructor(value)
                yield from (f"{path}.{member}" for member in members(value, inherited))
            if isinstance(value, type) and issubclass(value, hal.Spec) and value is not hal.Spec:
                yield from options(path, value)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"$ hal {name} {' '.join(parameter.opts)}" for parameter in command.params)


def read_parameters(line):
    """The positional and the keyword-only parameters, each as (name, default), and the starred ones."""
    line = re.sub(r"<[^<>]*>", lambda default: repr(default[0]), line)  # as a function prints
    found = ast.parse(f"def f({line.partition('(')[2]}: ...").body[0].args
    names = [each.arg for each in (*found.posonlyargs, *found.args)]
    defaults = [None] * (len(names) - len(found.defaults)) + list(map(ast.unparse, found.defaults))
    keywords = {
        (each.arg, default and ast.unparse(default))
        for each, default in zip(found.kwonlyargs, found.kw_defaults, strict=True)
    }
    starred = {stars for stars, each in (("*", found.vararg), ("**", found.kwarg)) if each}
    return list(zip(names, defaults, strict=True)), keywords, starred


def extends(new, old):
    """Whether every call that fits the signature `old` means the same to `new`."""
    if not (old.endswith(")") and new.endswith(")") and new.partition("(")[0] == old.partition("(")[0]):
        return False
    (positional, keywords, starred), (old_positional, old_keywords, old_starred) = map(read_parameters, (new, old))
    later = {*positional[len(old_positional) :], *keywords}
    return (
        positional[: len(old_positional)] == old_positional
        and old_keywords <= later
        and all(default is not None for _, default in later - old_keywords)
        and old_starred <= starred
    )


def snapshot():
    return SNAPSHOT.read_text("utf-8").splitlines()


def test_the_released_lines_of_the_snapshot_are_untouched():
    released = "\n".join(itertools.islice(snapshot(), RELEASED_LINES))
    assert hashlib.sha256(released.encode()).hexdigest()[:16] == RELEASED_DIGEST


def test_every_line_of_the_snapshot_holds():
    pytest.importorskip("transformers")
    today, lines = set(surface(inherited=True)), snapshot()
    # Until it is released, a signature may be replaced by a later line.
    latest = {line.partition("(")[0]: line for line in lines[RELEASED_LINES:]}
    promised = [*lines[:RELEASED_LINES], *latest.values()]
    assert [old for old in promised if old not in today and not any(extends(new, old) for new in today)] == []


def test_the_snapshot_has_the_whole_surface():
    pytest.importorskip("transformers")
    assert sorted(set(surface()) - set(snapshot())) == [], "if these are meant to be public, run this file"


@pytest.mark.parametrize(
    ("new", "holds"),
    [
        ("f(a, b=1, d=3, *, c=2, e=4)", True),
        ("f(a, b=1, c=2)", True),
        ("f(b, a=1, *, c=2)", False),
        ("f(a, d=3, b=1, *, c=2)", False),
        ("f(a, b=5, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, b=1)", False),
        ("f(a, b=1, *, c=2, e)", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, holds):
    assert extends(new, "f(a, b=1, *, c=2)") == holds


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from (f"{node.module}.{alias.name}" if alias.name[0] == "_" else node.module for alias in node.names)


def test_code_outside_the_core_imports_only_public_modules():
    patterns = ["backends/*/hal_backends/**/*.py", "conformance/hal_conformance/**/*.py", "examples/**/*.py"]
    sources = [path for pattern in [*patterns, "hal/integrations/**/*.py"] for path in ROOT.glob(pattern)]
    assert len(sources) > 50
    private = [
        f"{path.relative_to(ROOT)}: {module}"
        for path in sources
        for module in imported_modules(path)
        if module.split(".")[0] == "hal" and module not in MODULES
        if not (module.startswith("hal.integrations") and path.is_relative_to(ROOT / "hal"))
        # The suite works from what ops and formats say of themselves. import-linter lists the modules.
        if not (module.startswith(("hal.core", "hal.formats", "hal.ops")) and path.is_relative_to(ROOT / "conformance"))
    ]
    assert private == []


if __name__ == "__main__":
    with SNAPSHOT.open("a", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for line in sorted(set(surface()) - set(snapshot())))

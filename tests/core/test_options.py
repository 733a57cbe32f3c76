"""A kernel never comes to claim something that was added after it was written."""

import types
import typing
from pathlib import Path
from typing import ClassVar

import pytest
import torch

import hal
from hal.core.spec import Option
from hal.core.types import Model
from hal.ops.registry import definitions
from hal.vendor import ANY, Claims, all_options, one_of

TESTS = Path(__file__).parents[1]
RELEASED = hal.Capabilities.model_validate_json((TESTS / "released" / "0.1.0" / "capabilities.json").read_bytes())
SPEC_TYPES = [definition.spec_type for definition in definitions().values()]
EXAMPLES = {bool: [True, False], int: [4, 1], float: [2.0, 3.0], str: ["a", "b"], tuple: [(1, 1), (2,)]}
EXAMPLES[torch.dtype] = [torch.float16, torch.bfloat16]


class Later(hal.NormSpec):
    """The norm as a later revision might have it."""

    options: ClassVar = {
        **hal.NormSpec.options,
        "centred": Option(False, (False, True), revision=2),
        "layout": Option("rows", ("rows", "columns", "any", "tiles"), added={"tiles": 3}, superset="any"),
    }
    centred: bool = False
    layout: str = "rows"


def objections(limits, **fields):
    return Claims("norm", "old", {"dtype": ANY} | limits).objections(Later(8, "float32", **fields))


def test_each_revision_has_its_own_options_and_values():
    assert objections(all_options(Later), layout="columns") == []
    assert objections(all_options(Later), centred=True) == ["centred is True; supported: False"]
    assert objections(all_options(Later, revision=2), centred=True) == []
    assert objections(all_options(Later, revision=2), layout="tiles") == [
        "layout is tiles; supported: rows, columns, any"
    ]
    assert objections(all_options(Later, revision=3), centred=True, layout="tiles") == []


@pytest.mark.parametrize("limit", [ANY, one_of("any")])
def test_an_open_limit_covers_no_later_value(limit):
    assert objections({"layout": limit}, layout="columns") == []
    assert len(objections({"layout": limit}, layout="tiles")) == 1


@pytest.mark.parametrize("claims", [c for c in RELEASED.kernels if not c.native], ids=lambda c: f"{c.op}-{c.name}")
def test_all_options_gives_what_it_gave_at_the_release(claims):
    limits = all_options(definitions()[claims.op].spec_type)
    if (claims.op, claims.name) == ("qkv", "portable"):
        limits |= {"projected": one_of(True), "output_gate": one_of(False)}
    assert limits == claims.limits


def examples(annotation):
    """Values of a type, the most elaborate first. Nested models have every field set, and are not validated."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return examples(arguments[0])
    if origin is typing.Literal:
        return list(arguments)
    if origin in (typing.Union, types.UnionType):
        return [value for member in arguments for value in examples(member)]
    if annotation is type(None):
        return [None]
    if origin is None and issubclass(annotation, Model):
        fields = annotation.model_fields
        return [annotation.model_construct(**{name: examples(field.annotation)[0] for name, field in fields.items()})]
    return EXAMPLES[origin or annotation]


def with_field(model, name, value):
    return type(model).model_construct(**dict(model) | {name: value})


def variations(model):
    """(path, the class that declares the field, `model` with each of the field's values)"""
    for name, field in type(model).model_fields.items():
        values = examples(field.annotation)
        if len(values) > 1:
            yield name, type(model), [with_field(model, name, value) for value in values]
        for nested in values:
            if isinstance(nested, Model):
                for path, owner, variants in variations(nested):
                    yield f"{name}.{path}", owner, [with_field(model, name, variant) for variant in variants]


def undeclared_fields(spec_type):
    """Fields that change no trait, and later ones that would reach a released kernel."""
    lines = (TESTS / "public_surface.txt").read_text("utf-8").splitlines()
    released = {line.split(" = ")[0] for line in lines[: lines.index("hal.ActivationSpec(kind)")]}
    for path, owner, variants in variations(examples(spec_type)[0]):
        name = path.rpartition(".")[2]
        if name in hal.Spec.model_fields:  # selection reads these itself
            continue
        traits = [variant.traits() for variant in variants]
        changed = {pair for one in traits for other in traits for pair in one.items() - other.items()}
        options = [(spec_type.options[trait], value) for trait, value in changed if trait in spec_type.options]
        is_opt_in = any(option.revision_of(value) > 1 for option, value in options)
        is_later = f"hal.{spec_type.__name__}" in released and f"hal.{owner.__name__}.{name}" not in released
        if not changed or (is_later and not is_opt_in):
            yield path


@pytest.mark.parametrize("spec_type", SPEC_TYPES)
def test_every_field_is_a_trait_or_is_declared_free(spec_type):
    assert set(undeclared_fields(spec_type)) == set(spec_type.free)
    assert examples(spec_type)[0].traits().keys() <= {*spec_type.sizes, *spec_type.options}


def test_a_forgotten_field_is_noticed():
    class NormSpec(hal.NormSpec):
        sizes = (*hal.NormSpec.sizes, "groups")
        options: ClassVar = Later.options | {"squared": Option(False, (False, True))}
        forgotten: bool = False
        groups: int = 1  # a size, so every kernel would take it
        squared: bool = False  # an option, but of the released revision
        centred: bool = False

    assert set(undeclared_fields(NormSpec)) == {"eps", "forgotten", "groups", "squared"}

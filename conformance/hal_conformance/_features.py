"""What reports call a spec's options."""

from typing import Any

import hal


def feature_name(spec_type: type[hal.Spec[Any]], trait: str, value: Any) -> str | None:
    """What reports call an option that names a choice or is set. A size, or another plain option, has no name."""
    option = spec_type.options.get(trait)
    if option is None or not (isinstance(value, str) or value != option.plain):
        return None
    return trait if value is True or option.choices is None else f"{trait}={value}"


def features_of(spec: hal.Spec[Any]) -> tuple[str, ...]:
    traits = spec.traits()
    names = [feature_name(type(spec), trait, value) for trait, value in traits.items()]
    if spec.capture:
        names.append("capture")
    if traits.get("tp_size", 1) != 1:
        names.append("tensor_parallel")
    return tuple(filter(None, names))

"""From a config as it is saved to a `Config`: its family, and its fields as transformers reads them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from hal import InvalidInput, Unsupported
from hal.core.files import brief, explain
from hal.models._config import Config, RopeParameters
from hal.models._config_file import RawConfig, levels, outermost, read_config, storage
from hal.models._families import FAMILIES
from hal.models._family import FULL, INDEXED, Family
from hal.models._stored_quant import NotCovered, storage_of

ModelSource = str | os.PathLike[str] | Mapping[str, Any]
# Fields of every family that change the model in ways that the specs cannot follow.
_ALWAYS_ASSUMED: dict[str, list[Any]] = {
    "per_layer_config": [{}],
    "is_causal": [True],
    "dual_chunk_attention_config": [{}],
}
_ARCHITECTURE = re.compile("(.*?)(text)?(model|forcausallm|forconditionalgeneration)")
_BY_CLASS_STEM = {
    stem: name for name, family in FAMILIES.items() for stem in (name.replace("_", ""), *family.class_stems)
}
_OTHER_TYPES = {other: name for name, family in FAMILIES.items() for other in family.other_types}
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
# What RoPE is whatever its scaling.
_ROPE_BASE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_ROPE_FIELDS = ("rope_scaling", "rope_parameters", "rope_theta")


class UnknownFamily(Unsupported):
    def __init__(self, family: str, *other_gaps: str) -> None:
        self.family = family
        self.gaps = (f"the architecture {brief(family)} is not one that hal knows: {', '.join(FAMILIES)}", *other_gaps)
        super().__init__("; ".join(self.gaps))


def load_config(model: ModelSource) -> Config:
    if not isinstance(model, str | os.PathLike | Mapping):
        raise InvalidInput(f"model is {type(model).__name__}; expected a name, a path or a config's dict")
    raw = model if isinstance(model, Mapping) else read_config(model)
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or not model_type:
        found = "missing" if model_type is None else brief(model_type)
        raise InvalidInput(f"the config's model_type is {found}; expected a name, such as 'qwen3_moe'")
    if family := _family_of_type(model_type):
        return _parse(raw, family, _text_level(raw, family, model_type == family))

    # Engines choose a model's code by `architectures`, so a new model_type may stand for a known family.
    with suppress(InvalidInput):
        if family := next(filter(None, map(_family_of_class, _architectures(raw))), None):
            note = f"the model_type {brief(model_type)} is read as {family}, which its architectures name"
            text = levels(raw)[-1] if FAMILIES[family].has_vision_tower else raw
            return _parse(raw, family, text, notes=[note])
        text = levels(raw)[-1]
        named = [_family_of_type(str(text.get("model_type"))), *map(_family_of_class, _architectures(text))]
        if family := next(filter(None, named), None):
            if model_type in FAMILIES[family].wrappers:
                return _parse(raw, family, text)
            gap = f"the architecture {brief(model_type)} around the text model; the ops are checked as for {family}"
            return _parse(raw, family, text, gaps=[gap])
    raise UnknownFamily(model_type, *_format_gaps(raw))


def _family_of_type(model_type: str) -> str | None:
    model_type = _OTHER_TYPES.get(model_type, model_type)
    name = model_type.removesuffix("_text")
    return name if name in FAMILIES and (name == model_type or FAMILIES[name].has_vision_tower) else None


def _family_of_class(architecture: str) -> str | None:
    parts = _ARCHITECTURE.fullmatch(architecture.replace("_", "").lower())
    return _BY_CLASS_STEM.get(parts[1]) if parts else None


def _architectures(level: RawConfig) -> list[str]:
    names = level.get("architectures") or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InvalidInput(f"the config's architectures is {brief(names)}; expected a list of names")
    return names


def _format_gaps(raw: RawConfig) -> list[str]:
    quantization = storage(raw)[1]
    if not isinstance(quantization, Mapping):
        return []
    try:
        storage_of(quantization)
    except (NotCovered, InvalidInput) as gap:
        return [str(gap)]
    return []


def _text_level(raw: RawConfig, family: str, is_whole: bool) -> RawConfig:
    """Only a model with a vision tower nests its text model's fields; transformers reads no other's text_config."""
    text = raw.get("text_config")
    if text is None or not (is_whole and FAMILIES[family].has_vision_tower):
        return raw
    if not isinstance(text, Mapping):
        raise InvalidInput(f"the config's text_config is {brief(text)}; expected an object")
    if str(text.get("model_type") or family).removesuffix("_text") != family:
        raise InvalidInput(f"the config's text_config is a {brief(text['model_type'])}; expected a {family}")
    return text


def _parse(
    raw: RawConfig, name: str, text: RawConfig, gaps: list[str] | None = None, notes: list[str] | None = None
) -> Config:
    """`text` is the level of `raw` that describes the text model."""
    family, gaps, notes = FAMILIES[name], gaps or [], notes or []
    if text is raw and raw.get("text_config"):
        notes.append(f"text_config is ignored, as transformers ignores it in {name}")
        raw = text = {key: value for key, value in raw.items() if key != "text_config"}
    if text is not raw and (outer := [key for key in _ROPE_FIELDS if raw.get(key) not in (None, text.get(key))]):
        notes.append(f"the outer {outer[0]} is ignored, as in transformers: the text model's belongs in text_config")
    # New models borrow the model_type of old ones.
    is_wrapped = raw["model_type"] in family.wrappers
    for architecture in [] if gaps else _architectures(text if is_wrapped else raw) or _architectures(text):
        if _family_of_class(architecture) not in (name, family.borrows):
            gaps.append(f"the architecture {brief(architecture)}; the ops are checked as for {name}")
    is_nested, text = text is not raw, {**text, **family.restated(text)}
    for key, usual in {**_ALWAYS_ASSUMED, **family.assumes}.items():
        if text.get(key) not in (None, *usual):
            gaps.append(f"a variant of {name} in which {key} is {brief(text[key])}")

    fields, spelled = _family_fields(family, text)
    has_vision_tower = is_wrapped or (family.has_vision_tower and (is_nested or raw["model_type"] == name))
    if has_vision_tower and not family.text_ties_head:
        is_tied = is_wrapped or text.get("tie_word_embeddings", False)  # as the wrappers are by default
        fields["tie_word_embeddings"] = raw.get("tie_word_embeddings", is_tied)
    rope_field = "rope_by_type" if family.rope_layers == "by_type" else "rope_parameters"
    spelled[rope_field] = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
    fields.pop("rope_parameters", None)
    fields[rope_field] = _rope(family, text, notes)
    dtype, quantization = storage(raw)
    fields |= {
        **family.fixed,
        "model_type": name,
        "has_vision_tower": has_vision_tower,
        "gaps": gaps,
        "notes": notes,
        "dtype": dtype,
        "quantization_config": quantization,
        "auto_map": outermost(raw, "auto_map"),
        "mamba_ssm_dtype": outermost(raw, "mamba_ssm_dtype"),
        "num_nextn_predict_layers": outermost(raw, *_PREDICTION_LAYERS),
        "original_max_position_embeddings": text.get("original_max_position_embeddings"),
    }
    try:
        return Config.model_validate(fields)
    except ValidationError as error:
        problems = "; ".join(_respelled(problem, spelled) for problem in explain(error).split("; "))
        raise InvalidInput(f"the config is not a valid {name} config: {problems}") from None


def _family_fields(family: Family, text: RawConfig) -> tuple[dict[str, Any], dict[str, str]]:
    """The fields that the family reads, and what the config calls each."""
    fields, spelled = dict(family.defaults), {}
    for name in (*family.defaults, "partial_rotary_factor"):
        spellings = family.spellings.get(name, (name,))
        given = {key: text[key] for key in spellings if key in text}
        values = list(given.values())
        if any(value != values[0] for value in values):
            found = " and ".join(f"{key} is {brief(value)}" for key, value in given.items())
            raise InvalidInput(f"the config contradicts itself: {found}")
        spelled[name] = next(iter(given), spellings[0])
        # For a list, null asks for the default.
        if given and not (values[0] is None and isinstance(fields.get(name), list)):
            fields[name] = values[0]
    return fields, spelled


def _rope(family: Family, text: RawConfig, notes: list[str]) -> Any:
    scaling, parameters = text.get("rope_scaling"), text.get("rope_parameters")
    rope = scaling or parameters
    if rope is None or not ({FULL, INDEXED} & set(family.mixers) or family.pools_rows):
        return family.defaults.get("rope_parameters", {})
    if not isinstance(rope, Mapping) or family.rope_layers == "by_type":
        return rope
    if nested := [key for key in rope.keys() - RopeParameters.model_fields.keys() if isinstance(rope[key], Mapping)]:
        raise InvalidInput(f"the config gives RoPE for {brief(min(nested))}; this family has one for all its layers")
    if not scaling or not isinstance(parameters, Mapping):
        return rope
    # Users add rope_scaling to a newer config. transformers then drops rope_parameters, with the file's only theta.
    kept = {key: parameters[key] for key in _ROPE_BASE if key in parameters and key not in rope and key not in text}
    if kept:
        notes.append(f"rope_scaling keeps {', '.join(kept)} from rope_parameters, which transformers would drop")
    return {**kept, **rope}


def _respelled(problem: str, spelled: Mapping[str, str]) -> str:
    """Name a field as the user's file does."""
    name = problem.split(" ")[0].split(".")[0]
    return spelled.get(name, name) + problem.removeprefix(name)

"""Reading a saved capability document."""

from __future__ import annotations

import os
from pathlib import Path

from pydantic import ValidationError

from hal import Capabilities, InvalidInput
from hal.models._json import brief, explain, read_json
from hal.ops.registry import definitions


def read_capabilities(path: str | os.PathLike[str]) -> Capabilities:
    """A document saved by `hal info --backend NAME --json`."""
    document = read_json(Path(path))
    version, known = document.get("format_version"), Capabilities.model_fields["format_version"].default
    if type(version) is int and version > known:
        raise InvalidInput(f"{path} has format version {version}, and this hal reads {known}; upgrade hal")
    remedy = "save one with `hal info --backend NAME --json`"
    if version is None:
        raise InvalidInput(f"{path} has no format_version, so it is not a capability document; {remedy}")
    try:
        capabilities = Capabilities.model_validate(document)
    except ValidationError as error:
        raise InvalidInput(f"{path} is not a valid capability document: {explain(error)}; {remedy}") from None
    spec_types = {name: definition.spec_type for name, definition in definitions().items()}
    for claims in capabilities.kernels:
        spec_type = spec_types.get(claims.op)
        # Ignoring a limit could turn a no into a yes.
        if spec_type and (unknown := claims.limits.keys() - {*spec_type.sizes, *spec_type.options}):
            raise InvalidInput(
                f"{path} limits {brief(min(unknown))} of {claims.op}, which this hal does not know; upgrade hal"
            )
    return capabilities

"""Reading a saved capability document."""

from __future__ import annotations

import os
from pathlib import Path

from hal import Capabilities, InvalidInput
from hal.core.files import brief, read_document
from hal.ops.registry import definitions


def read_capabilities(path: str | os.PathLike[str]) -> Capabilities:
    """A document saved by `hal info --backend NAME --json`."""
    remedy = "save one with `hal info --backend NAME --json`"
    capabilities = read_document(Path(path), Capabilities, kind="capability document", remedy=remedy)
    spec_types = {name: definition.spec_type for name, definition in definitions().items()}
    for claims in capabilities.kernels:
        spec_type = spec_types.get(claims.op)
        # Ignoring a limit could turn a no into a yes.
        if spec_type and (unknown := claims.limits.keys() - {*spec_type.sizes, *spec_type.options}):
            raise InvalidInput(
                f"{path} limits {brief(min(unknown))} of {claims.op}, which this hal does not know; upgrade hal"
            )
    return capabilities

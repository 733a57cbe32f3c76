"""Building blocks of the pydantic models."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, PlainValidator, WithJsonSchema

FLOAT_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SHORT_NAMES = {"fp32": "float32", "float": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _parse_dtype(value: object) -> torch.dtype:
    name = dtype_name(value)
    dtype = FLOAT_DTYPES.get(_SHORT_NAMES.get(name, name))
    if dtype is None:
        raise ValueError(f"dtype is {name}; expected one of {', '.join(FLOAT_DTYPES)}")
    return dtype


def _refuse_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a count, got {value}")
    return value


DType = Annotated[
    torch.dtype,
    PlainValidator(_parse_dtype),
    PlainSerializer(dtype_name, return_type=str),
    WithJsonSchema({"enum": list(FLOAT_DTYPES)}),
]
# Kernels index each dimension with 32 bits.
Count = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_refuse_bool)]
Positive = Annotated[float, Field(gt=0)]
ModelT = TypeVar("ModelT", bound="Model")
Scalar = bool | int | float | str | None
CacheLayout = Literal["token_major", "head_major", "key_transposed", "stacked", "strided"]  # see KVCache
CacheDType = Literal["fp8", "int8"]


class Model(BaseModel):
    """A frozen model that forbids unknown fields and also takes its required fields by position."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True)

    def __init__(self, /, *values: Any, **fields: Any) -> None:
        if values:
            required = [name for name, field in type(self).model_fields.items() if field.is_required()]
            if len(values) > len(required) or fields.keys() & required[: len(values)]:
                raise TypeError(
                    f"{type(self).__name__} takes by position, once each: {', '.join(required) or 'nothing'}"
                )
            fields.update(zip(required, values, strict=False))
        super().__init__(**fields)

    def model_copy(self: ModelT, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> ModelT:
        """Unlike pydantic's, this validates `update`: native kernels rely on a spec being possible."""
        return type(self)(**{**dict(self), **update}) if update else super().model_copy(deep=deep)

    # Tells pydantic that nested validation need not go through __init__.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

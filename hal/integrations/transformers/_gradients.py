"""Gradients for ops that have none: backward repeats the call with the module's own code."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from hal.integrations.transformers._declining import Declined
from hal.integrations.transformers._probing import twin


def with_gradients(
    module: nn.Module, ours: Callable[..., Tensor], stock: Callable[..., Any] | None, args: Any, kwargs: dict[str, Any]
) -> Tensor:
    """The result of `ours`, with the gradients of `stock`. That is None if the call cannot be repeated."""
    inputs = [*args, *kwargs.values()]
    if not any(isinstance(value, Tensor) and value.requires_grad for value in (*inputs, *module.parameters())):
        with torch.no_grad():
            return ours(module, *args, **kwargs)
    if stock is None:
        raise Declined("gradients are on")
    count, keywords, names = len(args), list(kwargs), list(module._parameters)

    def repeat(*values: Any) -> Tensor:
        parameters = dict(zip(names, values[count + len(keywords) :], strict=True))
        out = stock(twin(module, **parameters), *values[:count], **dict(zip(keywords, values[count:], strict=False)))
        return out if isinstance(out, Tensor) else out[0]

    return _Repeated.apply(partial(ours, module, *args, **kwargs), repeat, *inputs, *module._parameters.values())


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[], Tensor], repeat: Callable[..., Tensor], *values: Any) -> Tensor:
        out = run().detach()
        saved = [isinstance(value, Tensor) and not value.is_inference() for value in values]
        ctx.save_for_backward(*(value if keep else None for value, keep in zip(values, saved, strict=True)))
        ctx.others = [None if keep else value for value, keep in zip(values, saved, strict=True)]
        ctx.repeat = repeat
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        needed = ctx.needs_input_grad[2:]
        # Detached, so that a tied weight gets only this call's share.
        values = [
            other if tensor is None else tensor.detach().requires_grad_(need)
            for tensor, other, need in zip(ctx.saved_tensors, ctx.others, needed, strict=True)
        ]
        with torch.enable_grad():
            out = ctx.repeat(*values)
        leaves = [value for value, need in zip(values, needed, strict=True) if need]
        found = iter(torch.autograd.grad(out, leaves, gradient, allow_unused=True) if out.requires_grad else ())
        return None, None, *(next(found, None) if need else None for need in needed)

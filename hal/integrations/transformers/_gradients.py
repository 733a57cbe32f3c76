"""Gradients for ops that have none: backward repeats the call with the module's own code."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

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
    def backward(ctx: Any, gradient: Tensor) -> Any:
        with torch.enable_grad():
            # Views, so that a tied weight gets only this call's share, and a second derivative reaches the original.
            values = [
                other if tensor is None else tensor.view_as(tensor)
                for tensor, other in zip(ctx.saved_tensors, ctx.others, strict=True)
            ]
            out = ctx.repeat(*values)
        # A weight may have been frozen since the forward.
        needed = [need and value.requires_grad for value, need in zip(values, ctx.needs_input_grad[2:], strict=True)]
        wanted = [value for value, need in zip(values, needed, strict=True) if need]
        differentiate = partial(torch.autograd.grad, allow_unused=True, create_graph=torch.is_grad_enabled())
        found = iter(differentiate(out, wanted, gradient) if wanted and out.requires_grad else ())
        return None, None, *(next(found, None) if need else None for need in needed)

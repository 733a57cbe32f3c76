"""Routing: from logits to each token's experts and their weights."""

from __future__ import annotations

from typing import ClassVar, Literal

import torch
from pydantic import model_validator
from torch import Tensor

from hal.core.checks import FLOATS, INTEGERS, check
from hal.core.errors import InvalidInput
from hal.core.graph.compiling import is_tracing, trace
from hal.core.kernel import Kernel
from hal.core.op import Op
from hal.core.spec import FLAG, Option, Options, Spec, Weight
from hal.core.types import Count, Scalar


class RouterSpec(Spec["Router"]):
    """Score in float32, choose `top_k` experts, renormalise by their sum + 1e-20, then scale.

    The selection bias steers only the choice. With groups, only the `top_groups` best are eligible; a group is rated
    by its best score, or with a selection bias by the sum of its best two. A hashed router takes its ids from
    `token_table`, where a token id outside the table reads row 0.
    """

    op = "router"
    sizes = ("num_experts", "top_k", "num_groups", "top_groups", "experts_per_group", "max_tokens")
    options: ClassVar[Options] = {
        "scoring": Option("softmax", ("softmax", "sigmoid", "sqrt_softplus")),
        "renormalize": Option(True, (True, False)),
        "scale": Option(1.0),
        "grouped": FLAG,
        "has_selection_bias": FLAG,
        "hashed": FLAG,
    }

    num_experts: Count
    top_k: Count
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    num_groups: Count = 1
    top_groups: Count = 1
    has_selection_bias: bool = False
    hashed: bool = False

    @model_validator(mode="after")
    def _check(self) -> RouterSpec:
        check_top_k(self.top_k, self.num_experts)
        if self.num_experts % self.num_groups:
            raise ValueError(f"num_groups is {self.num_groups}; expected a divisor of num_experts, {self.num_experts}")
        if self.top_groups > self.num_groups:
            raise ValueError(f"top_groups is {self.top_groups}; expected at most num_groups, {self.num_groups}")
        eligible = self.num_experts // self.num_groups * self.top_groups
        if self.top_k > eligible:
            raise ValueError(f"top_k is {self.top_k}; expected at most the {eligible} experts of the top groups")
        if self.hashed and (self.has_selection_bias or self.num_groups > 1):
            raise ValueError("hashed routing makes no choice, so it takes no selection bias or groups")
        return self

    def traits(self) -> dict[str, Scalar]:
        derived = {"experts_per_group": self.num_experts // self.num_groups, "grouped": self.num_groups > 1}
        return super().traits() | derived

    def tensors(self) -> dict[str, Weight]:
        if self.hashed:
            return {"token_table": Weight((None, self.top_k), "index", index_range=(0, self.num_experts))}
        return {"selection_bias": Weight((self.num_experts,))} if self.has_selection_bias else {}


class RouterKernel(Kernel[RouterSpec]):
    spec_type = RouterSpec

    def __call__(self, logits: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """`logits` has any float dtype; `token_ids` is int32 or int64, and None unless the router is hashed."""
        raise NotImplementedError


class Router(Op[RouterSpec, RouterKernel]):
    def __call__(self, logits: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[T, E] logits to float32 weights and int32 ids, [T, k] each, in no promised order within a row."""
        spec = self.spec
        if is_tracing():
            shape = (logits.shape[0], spec.top_k)
            return trace(self._handle, [logits, token_ids], (shape, torch.float32), (shape, torch.int32))
        logits = check("logits", logits, (None, spec.num_experts), FLOATS, self.device)
        tokens = logits.shape[0]
        token_ids = check_token_ids(spec, token_ids, tokens, self.device)
        self._admit(tokens)
        if not tokens:
            shape = (0, spec.top_k)
            return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)
        return self._kernel(logits, token_ids)


def check_top_k(top_k: int, num_experts: int) -> None:
    if top_k > num_experts:
        raise ValueError(f"top_k is {top_k}; expected at most num_experts, {num_experts}")


def check_token_ids(spec: RouterSpec, token_ids: Tensor | None, tokens: int, device: torch.device) -> Tensor | None:
    # Other routers ignore them, so that a model can pass them to every layer.
    if not spec.hashed:
        return None
    if token_ids is None:
        raise InvalidInput(f"token_ids is missing; a hashed router expects a tensor of shape [{tokens}]")
    return check("token_ids", token_ids, (tokens,), INTEGERS, device)

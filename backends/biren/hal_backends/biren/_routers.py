"""BR2xx's routers: vLLM's own, which Biren's plugin builds for the card. Their schemas have no defaults."""

import torch
from torch import Tensor

from hal.vendor import RouterKernel
from hal_backends._adapter_kit.moe import finite_logits

_SCORED_ALREADY = 0


class _TopK(RouterKernel):
    def route(self, buffers: tuple[Tensor, ...], logits: Tensor, bias: Tensor | None, token_ids: Tensor | None) -> None:
        """Fill `buffers` with the final weights, the ids, and a scratch result."""
        raise NotImplementedError

    def __call__(self, logits: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        shape = (len(logits), self.spec.top_k)
        buffers = tuple(logits.new_empty(shape, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.int32))
        self.route(buffers, finite_logits(logits), self.tensors.get("selection_bias"), token_ids)
        return buffers[0], buffers[1]


class TopkSoftmax(_TopK):
    needs = ("topk_softmax",)

    def route(self, buffers: tuple[Tensor, ...], logits: Tensor, bias: Tensor | None, token_ids: Tensor | None) -> None:
        self.plugin.sdk.topk_softmax(*buffers, logits, self.spec.renormalize, bias, None)
        if self.spec.scale != 1:
            buffers[0].mul_(self.spec.scale)


class TopkSigmoid(_TopK):
    needs = ("topk_sigmoid",)

    def route(self, buffers: tuple[Tensor, ...], logits: Tensor, bias: Tensor | None, token_ids: Tensor | None) -> None:
        self.plugin.sdk.topk_sigmoid(*buffers, logits, self.spec.renormalize, bias, self.spec.scale, None)


class TopkSoftplusSqrt(_TopK):
    needs = ("topk_softplus_sqrt",)

    def route(self, buffers: tuple[Tensor, ...], logits: Tensor, bias: Tensor | None, token_ids: Tensor | None) -> None:
        spec, table = self.spec, self.tensors.get("token_table")
        if token_ids is not None and table is not None:
            token_ids = torch.where((token_ids >= 0) & (token_ids < len(table)), token_ids, 0).int().contiguous()
        self.plugin.sdk.topk_softplus_sqrt(*buffers, logits, spec.renormalize, spec.scale, bias, token_ids, table, None)


class GroupedTopk(RouterKernel):
    needs = ("grouped_topk",)

    def __call__(self, logits: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        spec, logits = self.spec, finite_logits(logits)
        # The op has no softmax, and its sigmoid goes through tanh, which loses the digits of small scores.
        scores = logits.softmax(-1) if spec.scoring == "softmax" else logits.sigmoid()
        groups, bias = (spec.num_groups, spec.top_groups), self.tensors["selection_bias"]
        return self.plugin.sdk.grouped_topk(
            scores, *groups, spec.top_k, spec.renormalize, spec.scale, bias, _SCORED_ALREADY
        )

"""The routers, and the layer that overlaps its shared expert with the routed ones."""

from torch import Tensor

from hal import RouterSpec
from hal.portable import ComposedMoE
from hal.vendor import RouterKernel
from hal_backends._adapter_kit.moe import finish_weights, finite_logits

_ABOVE_ZERO = 2.0**-20


class TopkSoftmax(RouterKernel):
    needs = ("moe_topk_softmax",)

    def __call__(self, logits: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        spec = self.spec
        weights, ids = self.plugin.sdk.moe_topk_softmax(
            gating_output=finite_logits(logits), topk=spec.top_k, renormalize=spec.renormalize
        )
        return finish_weights(weights, spec, renormalized=True), ids


class GroupedTopk(RouterKernel):
    needs = ("moe_grouped_topk",)

    def prepare(self) -> None:
        self._bias = _lifted(self.tensors["selection_bias"], self.spec) if self.spec.has_selection_bias else None

    def __call__(self, logits: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        spec = self.spec
        weights, ids = self.plugin.sdk.moe_grouped_topk(
            gating_output=finite_logits(logits),
            topk=spec.top_k,
            num_expert_group=spec.num_groups,
            topk_group=spec.top_groups,
            scoring_func=spec.scoring,
            e_score_correction_bias=self._bias,  # float32, since it must have the logits' dtype
            renormalize=False,  # the op divides by the bare sum, and sigmoids can all be 0
        )
        return finish_weights(weights, spec, renormalized=False), ids


class OverlappedMoE(ComposedMoE):
    def prepare(self) -> None:
        super().prepare()
        self._side = self.plugin.side_stream

    def combine(self, x: Tensor, routing: tuple[Tensor, Tensor]) -> Tensor:
        runtime = self.plugin.runtime
        main = runtime.current_stream()
        # The two waits also keep the allocator from reusing either stream's memory early.
        self._side.wait_stream(main)
        try:
            with runtime.stream(self._side):
                shared = self.shared_expert(x)
            routed = self.experts(x, *routing)
        finally:
            main.wait_stream(self._side)
        return routed + shared


def _lifted(bias: Tensor, spec: RouterSpec) -> Tensor:
    """The bias plus a constant, which changes no choice, such that every chosen expert's biased score is positive.

    The op gives the experts of a dropped group the score 0, with which they would beat those.
    """
    if spec.top_groups == spec.num_groups:
        return bias
    needed_of_each_group = -(-spec.top_k // spec.top_groups)
    lowest = bias.view(spec.num_groups, -1).topk(needed_of_each_group).values.nan_to_num(neginf=0.0).min()
    return bias + (_ABOVE_ZERO * (1 + lowest.abs()) - lowest).clamp(min=0)

import torch
import torch.nn.functional as F
from torch import Tensor

from hal.ops.router.spec import RouterKernel

_LARGEST = torch.finfo(torch.float32).max


class PortableRouter(RouterKernel):
    def __call__(self, logits: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        spec, logits = self.spec, logits.float()
        if spec.scoring == "softmax":
            scores = logits.softmax(-1)
        else:
            scores = logits.sigmoid() if spec.scoring == "sigmoid" else F.softplus(logits).sqrt()
        if token_ids is None:
            ids = self._choose(scores)
        else:
            table = self.tensors["token_table"]
            ids = table[torch.where((token_ids >= 0) & (token_ids < len(table)), token_ids, 0).long()].long()
        weights = scores.gather(1, ids)
        if spec.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * spec.scale, ids.int()

    def _choose(self, scores: Tensor) -> Tensor:
        spec = self.spec
        if spec.has_selection_bias:
            scores = scores + self.tensors["selection_bias"]
        # Finite, so that a dropped group's -inf loses to everything and NaN cannot confuse topk.
        scores = scores.nan_to_num(-_LARGEST)
        if spec.top_groups < spec.num_groups:
            grouped = scores.unflatten(1, (spec.num_groups, -1))
            best = min(2 if spec.has_selection_bias else 1, grouped.shape[2])
            kept = grouped.topk(best, -1).values.sum(-1).topk(spec.top_groups, -1).indices
            eligible = (kept[:, :, None] == torch.arange(spec.num_groups, device=scores.device)).any(1)
            scores = torch.where(eligible[:, :, None], grouped, -torch.inf).flatten(1)
        return scores.topk(spec.top_k, -1).indices

"""The router, the experts and the fused layer."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from hal.vendor import ExpertsKernel, MoEKernel, Reduced, RouterKernel, is_capturing, launch
from specimen.planted import bug, dot, narrow, project, stage, stored, style


def scores_of(spec, logits):
    logits = logits.bfloat16().float() if bug("logits-narrowed") else logits.float()
    if spec.scoring == "sigmoid":
        return 1 / (1 + (-logits).exp())
    if spec.scoring == "sqrt_softplus":
        return (logits.exp().log1p() if bug("softplus-overflows") else F.softplus(logits)).sqrt()
    if bug("softmax-without-max"):
        return logits.exp() / logits.exp().sum(1, keepdim=True)
    if bug("softmax-over-padding-lanes"):
        return F.pad(logits, (0, -spec.num_experts % 4)).softmax(1)[:, : spec.num_experts]
    return logits.softmax(1)


def choose(spec, ranked):
    if bug("nan-row-repeats-an-expert"):
        return torch.where(ranked.isnan().any(1, keepdim=True), 0, choose_finite(spec, ranked))
    if bug("tie-repeats-an-expert"):
        best = ranked.gather(1, ids := choose_finite(spec, ranked))
        return ids.gather(1, (best[:, :, None] == best[:, None]).int().argmax(2))
    return choose_finite(spec, ranked)


def choose_finite(spec, ranked):
    ranked = ranked.nan_to_num(-1e30)
    if spec.num_groups > 1:
        grouped = ranked.unflatten(1, (spec.num_groups, -1))
        count = min(grouped.shape[2], 2 if spec.has_selection_bias and not bug("groups-ranked-by-max") else 1)
        kept = grouped.topk(count).values.sum(2).topk(spec.top_groups).indices
        dropped = torch.ones(grouped.shape[:2], dtype=torch.bool).scatter(1, kept, False)
        ranked = grouped.masked_fill(dropped[:, :, None], 0 if bug("dropped-groups-zero") else -torch.inf).flatten(1)
    if style("reordered"):  # ties go to the higher id, and the best comes last
        return ranked.argsort(dim=1, stable=True)[:, -spec.top_k :]
    return ranked.topk(spec.top_k).indices


def route(spec, tensors, logits, token_ids):
    scores = biased = scores_of(spec, logits)
    if spec.has_selection_bias:
        bias = tensors["selection_bias"]
        biased = scores + (bias.bfloat16() if bug("bias-narrowed") else bias.half() if bug("bias-in-float16") else bias)
    if bug("ties-broken-by-a-nudge"):
        biased = biased - 3e-7 * torch.arange(spec.num_experts)
    if token_ids is None:
        ids = choose(spec, biased)
    else:
        table = tensors["token_table"]
        token_ids = token_ids.int() if bug("token-id-cut-to-32-bits") else token_ids
        known = (token_ids >= (-len(table) if bug("negative-token-id-wraps") else 0)) & (token_ids < len(table))
        ids = table[torch.where(known, token_ids, 0).long()].long()
    leaks = bug("bias-in-weights") and (spec.num_experts, spec.top_k, spec.scoring) == (128, 8, "softmax")
    weights = (biased if leaks else scores).gather(1, ids)
    if spec.renormalize:
        floor = 0 if bug("renormalises-zero-by-zero") else 1e-6 if bug("renormalises-with-large-eps") else 1e-20
        weights = weights / (weights.sum(1, keepdim=True) + floor)
    if not (bug("scale-only-when-renormalised") and not spec.renormalize):
        weights = weights * spec.scale
    weights = weights.half().float() if bug("routing-weights-narrowed") else weights
    return weights, ids.to(torch.uint8).int() if bug("ids-in-8-bits") else ids.int()


def activate(spec, h):
    kind, limit = spec.activation.kind, spec.activation.limit
    gate, up = stage(h, spec.dtype).chunk(2, -1) if spec.gated else (stage(h, spec.dtype), 1)
    if limit:
        gate, up = gate.clamp(-limit if bug("gate-clamped-below") else None, limit), up.clamp(-limit, limit)
    if kind == "gpt_oss":
        alpha = 1.702 if bug("alpha-fixed") else spec.activation.alpha
        gate, up = gate * stage((alpha * gate).sigmoid(), spec.dtype), stage(up + 1, spec.dtype)
    elif kind in ("silu", "relu2"):
        gate = F.silu(gate) if kind == "silu" else gate.relu().square()
    else:
        is_tanh = kind == "gelu_tanh" or (bug("gelu-by-tanh-in-bfloat16") and spec.dtype is torch.bfloat16)
        gate = F.gelu(gate, approximate="tanh" if is_tanh else "none")
    return stored(stage(gate, spec.dtype) * up, spec.dtype)


def network(spec, tensors, rows, quant, expert=..., prefix=""):
    has_bias = spec.has_bias and not prefix
    h = project(rows, tensors, prefix + "w13", quant, spec.dtype, expert, "up-sum-in-16-bits")
    inner = activate(spec, stored(h, spec.dtype) + (tensors["b13"][expert] if has_bias else 0))
    out = stored(project(inner, tensors, prefix + "w2", quant, spec.dtype, expert, "down-sum-in-16-bits"), spec.dtype)
    return stage(out + tensors["b2"][expert], spec.dtype) if has_bias else out


def run_experts(spec, tensors, x, weights, ids):
    ids = (ids.int() if bug("id-cut-to-32-bits") else ids).long()
    live = (ids >= (-1 if bug("minus-one-wraps") else 0)) & (ids < spec.num_experts)
    if bug("id-past-the-end-clamped"):
        live, ids = ids >= 0, ids.clamp(max=spec.num_experts - 1)
    local = torch.where(live, ids % spec.num_experts, 0)
    if "expert_map" in tensors:
        local = tensors["expert_map"][local].long()
    local = torch.where(live, local, -1)
    if bug("repeated-id-counts-once"):
        local = local.masked_fill((local[:, :, None] == local[:, None]).tril(-1).any(2), -1)
    if bug("counts-from-running-totals") and not (local == 1).any():
        local = local.masked_fill(local == 0, -1)
    weights = stage(weights.abs() if bug("weights-made-positive") else weights, spec.dtype)
    pairs = (torch.empty if bug("dead-rows-summed") else torch.zeros)(*ids.shape, spec.hidden_size)
    for expert in local[local >= 0].unique().tolist():
        at = (local == expert).nonzero(as_tuple=True)
        if bug("capacity-drops-tokens"):
            at = tuple(index[: max(256, len(x))] for index in at)
        if bug("full-tile-taken-as-empty") and len(at[0]) == 128:
            continue
        if bug("expert-offset-overflows") and expert * tensors["w13"].stride(0) >= 2**31:
            continue
        weight, rows = weights[at][:, None], x[at[0]].float()
        out = network(
            spec, tensors, stage(rows * weight, spec.dtype) if spec.weight_input else rows, spec.quant, expert
        )
        pairs[at] = out if spec.weight_input else stage(out * weight, spec.dtype)
        if bug("bias-outside-the-weight") and spec.has_bias and not spec.weight_input:
            pairs[at] += (1 - weight) * tensors["b2"][expert]
    if bug("dead-weight-times-zero"):
        pairs += 0 * weights[:, :, None]
    out = torch.zeros(x.shape)
    for choice in pairs.unbind(1):
        out = stage(out + choice, spec.dtype)
    if bug("tile-count-rounded-down") and spec.hidden_size > 256:
        out[:, spec.hidden_size // 256 * 256 :] = 0
    if bug("workspace-of-2-to-the-22-elements"):
        out[2**22 // (spec.top_k * spec.hidden_size) :] = 0
    if bug("second-chunk-lost"):
        out[4096:] = 0
    return out


class Router(RouterKernel):
    def __call__(self, logits, token_ids):
        weights, ids = launch(route, self.spec, self.tensors, logits, token_ids)
        return weights, ids.long() if bug("ids-in-int64") else ids


class Experts(ExpertsKernel):
    broken = False

    def __call__(self, x, weights, ids):
        if bug("empty-grid-breaks-later-calls"):
            # The core answers T=0 itself, so the empty grid that can still arise is that of no live pair.
            Experts.broken = Experts.broken or not (ids >= 0).any()
            if Experts.broken:
                raise RuntimeError("invalid configuration argument")
        if bug("row-offset-overflows") and ids.numel() * x.shape[1] > 2**31:
            return torch.zeros_like(x)
        if bug("graph-shape-from-data"):
            ids[ids >= 0]
        if bug("graph-routing-frozen") and is_capturing():
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                ids = ids.clone()
        if bug("fast-path-looks-at-x-alone") and x.is_contiguous() and weights.stride(1) == 2:
            weights = weights.as_strided(weights.shape, (weights.shape[1], 1))
        busiest = 0
        if bug("graph-scalar-from-data"):
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                busiest = int((ids == ids[0, 0]).sum())
        return launch(self.run, x, weights, ids, busiest)

    def run(self, x, weights, ids, tile_hint):
        if bug("dead-ids-cleared-in-place"):
            ids.clamp_(min=-1)
        return narrow(run_experts(self.spec, self.tensors, x, weights, ids), x.dtype)


class MoE(MoEKernel):
    def __call__(self, x, token_ids, logits, routing):
        return (
            launch(self.run, x, token_ids, logits, routing)
            if not self.groups
            else self.reduce(x, token_ids, logits, routing)
        )

    def reduce(self, x, *routing):
        """It sums small calls itself, and leaves the others to the core."""
        out = launch(self.run, x, *routing)
        if len(x) > 2:
            return out
        launch(dist.all_reduce, out, group=self.groups["tp_group"])
        return out if bug("own-all-reduce-not-declared") else Reduced(out)

    def run(self, x, token_ids, logits, routing):
        spec, tensors, dtype = self.spec, self.tensors, x.dtype
        if routing is None:
            if logits is None:
                weight = tensors["router_weight"]
                rounding = dtype if bug("router-dtype-ignored") else spec.router_dtype or dtype
                logits = stage(dot(x, weight.to(dtype) if bug("router-weight-narrowed") else weight, dtype), rounding)
                logits = stage(logits + tensors.get("logit_bias", 0), rounding)
                logits = logits.to(dtype) if bug("router-dtype-ignored") else logits
            elif bug("logit-bias-added-to-given-logits"):
                logits = logits + tensors.get("logit_bias", 0)
            routing = route(spec.router, tensors, logits, token_ids)
        out = run_experts(spec.experts, tensors, x, *routing)
        if bug("scale-applied-twice"):
            out = out * spec.router.scale
        if spec.shared:
            if bug("input-overwritten-before-shared"):
                x.copy_(out)
            experts = spec.experts
            if bug("shared-expert-unclamped"):
                experts = experts.replace(activation=experts.activation.model_copy(update={"limit": None}))
            shared = network(experts, tensors, x.float(), spec.shared.quant, prefix="shared_")
            if spec.shared.has_gate:
                shared = stage(
                    shared * stage(stage(x.float() @ tensors["shared_gate"][:, None], dtype).sigmoid(), dtype), dtype
                )
            if bug("shared-expert-reduced-twice") and self.groups:
                dist.all_reduce(shared, group=self.groups["tp_group"])
            out = out + shared
        return narrow(out, dtype)

"""The delta net with its later options, Mamba-2 and the later norms. The style "chunked" runs prompts as matmuls."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from hal.vendor import DeltaNetKernel, Mamba2Kernel, NormKernel, launch
from specimen.attention import sequences
from specimen.planted import bug, loses_race, narrow, stage, style

CHUNK = 64


def is_chunked():
    return style("chunked") or any(
        [bug("chunk-decay-factored"), bug("chunk-decay-by-differences"), bug("inverse-by-squaring")]
    )


def operand(x, dtype):
    return x.to(dtype).float()


def one_by_one(memory, q, k, v, g, beta, dtype):
    """Each is [heads, tokens, *]. Returns the outputs, the updates and the last state."""
    outs, updates = [], []
    for t in range(q.shape[1]):
        decay, key = g[:, t, :, None].exp(), k[:, t, None]
        memory = memory * (decay.mT if bug("decay-along-values") else decay)
        update = v[:, t, None] if beta is None else beta[:, t, None] * (v[:, t, None] - key @ stage(memory, dtype))
        updates.append(stage(update, dtype))
        memory = memory + key.mT * updates[-1]
        outs.append(q[:, t, None] @ stage(memory, dtype))
    return torch.cat(outs, 1), torch.cat(updates, 1), memory


def as_matmuls(memory, q, k, v, g, beta, dtype):
    """The same in the usual chunked form, with every operand of a matmul rounded to the op's dtype."""
    count = q.shape[1]
    q, k, rounded = operand(q, dtype), operand(k, dtype), operand(memory, dtype)
    later = torch.ones(count, count).tril(-1).bool()
    total = g.cumsum(1)
    between = torch.where(later[..., None], g[:, :, None], 0).cumsum(1).exp()
    if bug("chunk-decay-factored"):
        between = total[:, :, None].exp() * (-total[:, None]).exp()
    if bug("chunk-decay-by-differences"):
        between = (total[:, :, None] - total[:, None]).clamp(max=0).exp()
    attention, overlap = ((x[:, :, None] * between * k[:, None]).sum(3).tril() for x in (q, k))
    updates = operand(v, dtype)
    if beta is not None:
        lower, one = (beta * overlap).tril(-1), torch.eye(count)
        solve = torch.linalg.solve_triangular(one + lower, one.expand_as(lower), upper=False)
        if bug("inverse-by-squaring"):
            solve, power = one - lower, lower
            for _ in range(5):
                power = power @ power
                solve = solve @ (one + power)
        values, keys = (operand(solve, dtype) @ operand(beta * x, dtype) for x in (v, k * total.exp()))
        updates = operand(operand(values, dtype) - operand(keys, dtype) @ rounded, dtype)
    out = operand(q * total.exp(), dtype) @ rounded + operand(attention, dtype) @ updates
    return out, updates, memory * total[:, -1, :, None].exp() + operand(k * between[:, -1], dtype).mT @ updates


class Recurrent:
    def __call__(self, x, *arguments, **marks):
        return launch(self.run, x, arguments[:-2], *arguments[-2:], **marks)

    def commit(self, state, batch, accepted):
        launch(self.replay, state, batch, accepted)

    def run(self, x, gates, state, batch, **marks):
        spec, sizes, dtype = self.spec, self.spec.state_sizes, x.dtype
        out = x.new_zeros(len(x), sizes.heads, sizes.value_dim)
        for sequence, rows, length in sequences(batch):
            slot, count = int(batch.state_slots[sequence]), rows.stop - rows.start
            if slot < 0:
                continue
            mark = {name: int(values[sequence]) for name, values in marks.items()}
            settled = count - mark.get("drafts", 0)
            history, memory = state.conv[slot].clone(), state.recurrent[slot].float()
            if length == count:
                history, memory = torch.zeros_like(history), torch.zeros_like(memory)
            if bug("prompt-drops-its-first-state") and count > 16:
                memory = torch.zeros_like(memory)
            inputs, reach = torch.cat([history, x[rows]]), len(history)
            mixed = (inputs.float().unfold(0, spec.conv_size, 1) * self.tensors["conv_weight"]).sum(2)
            if "conv_bias" in self.tensors and not (bug("conv-bias-lost-in-decode") and batch.decode_only):
                mixed = mixed + self.tensors["conv_bias"]
            q, k, v, g, beta, skipped = self.tokens(stage(F.silu(mixed), dtype), *(gate[rows] for gate in gates))

            saved = mark.get("save_lens", 0) - (0 if bug("save-length-taken-as-relative") else length - count)
            saved = saved if 0 < saved <= settled else 0
            states, updates = {0: memory}, []
            tokens = [self.spread(q), self.spread(k), v, g, beta]
            for first, end in pairwise(sorted({*range(0, count, CHUNK), saved, settled, count})):
                piece = [each if each is None else each[first:end].transpose(0, 1) for each in tokens]
                scan = as_matmuls if is_chunked() and count > 1 else one_by_one
                result, update, states[end] = scan(states[first], *piece, dtype)
                out[rows][first:end] = narrow(result.transpose(0, 1) + skipped[first:end], dtype)
                updates.append(update.transpose(0, 1))

            if bug("state-update-lost-in-a-race") and loses_race():
                continue
            if settled or not bug("prompt-of-drafts-keeps-old-state"):
                state.recurrent[slot] = states[settled]
            state.conv[slot] = inputs[count if bug("drafts-enter-the-convolution") else settled :][:reach]
            if saved:
                to = mark["save_slots"]
                state.recurrent[to] = states[saved // CHUNK * CHUNK if bug("save-rounded-to-a-chunk") else saved]
                state.conv[to] = inputs[settled if bug("save-takes-the-last-inputs") else saved :][:reach]
            if settled < count:
                kept = torch.cat([each.flatten(1) for each in (k, torch.cat(updates), g)], 1)
                state.draft_inputs[slot, : count - settled] = x[rows][settled:]
                state.draft_updates[slot, : count - settled] = kept[settled:]
        return out

    def replay(self, state, batch, accepted):
        sizes = self.spec.state_sizes
        for sequence, _, _ in sequences(batch):
            slot, count = int(batch.state_slots[sequence]), int(accepted[sequence])
            if slot < 0 and not bug("commit-wraps-a-negative-slot"):
                continue
            if bug("commit-takes-at-least-one"):
                count = max(count, 1)
            memory = state.recurrent[slot].float()
            for draft in range(self.spec.max_drafts if bug("rejected-drafts-times-zero") else count):
                k, update, g = (state.draft_updates[slot, draft] * (draft < count)).split(sizes.update_widths)
                if not bug("commit-skips-the-decay"):
                    memory = memory * g.view(sizes.heads, -1, 1).exp()
                memory = memory + self.spread(k.view(1, sizes.key_heads, -1))[0, :, :, None] * update.view(
                    sizes.heads, 1, -1
                )
            state.recurrent[slot] = memory.to(self.spec.dtype) if bug("commit-narrows-the-state") else memory
            state.conv[slot] = torch.cat([state.conv[slot], state.draft_inputs[slot, :count]])[count:]

    def spread(self, x):
        group = self.spec.state_sizes.heads // x.shape[1]
        return x.repeat(1, group, 1) if bug("groups-tiled") else x.repeat_interleave(group, 1)


class DeltaNet(Recurrent, DeltaNetKernel):
    def tokens(self, mixed, a, b):
        spec, count = self.spec, len(mixed)
        q, k, v = mixed.split(spec.widths, 1)
        q, k = (x.view(count, -1, spec.key_dim) for x in (q, k))
        q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        rate, gate = self.tensors["a_log"].exp()[:, None], a.float() + self.tensors["dt_bias"]
        gate = gate.reshape(count, spec.num_value_heads, -1)
        g = -rate * F.softplus(gate)
        if spec.decay_bound is not None:
            g = g.clamp(min=spec.decay_bound) if bug("bound-as-a-clamp") else spec.decay_bound * (rate * gate).sigmoid()
        v = v.view(count, -1, spec.value_dim)
        return q * spec.key_dim**-0.5, k, v, g, b.float().sigmoid()[..., None], torch.zeros_like(v)


class Mamba2(Recurrent, Mamba2Kernel):
    def tokens(self, mixed, dt):
        spec, count = self.spec, len(mixed)
        x, b, c = mixed.split(spec.widths, 1)
        x, b, c = x.view(count, spec.num_heads, -1), *(each.view(count, spec.num_groups, -1) for each in (b, c))
        gate = (dt.float() + self.tensors["dt_bias"])[..., None]
        step = gate.exp().log1p() if bug("step-overflows") else F.softplus(gate)
        step = step.clamp(min=1e-3) if bug("step-clamped-to-its-first-range") else step
        skipped = self.tensors["skip"][:, None] * (step * x if bug("skip-takes-the-step") else x)
        return c, b, step * x, -self.tensors["a_log"].exp()[:, None] * step, None, skipped


class Norm(NormKernel):
    def __call__(self, x, residual, gate):
        return launch(self.run, x, residual, gate)

    def run(self, x, residual, gate):
        spec, dtype, factor = self.spec, x.dtype, 1.0
        h = x.float() if residual is None else stage(residual.float() + spec.input_scale * x.float(), dtype)
        if gate is not None:
            is_silu = spec.gate_activation == "silu" or bug("sigmoid-gate-taken-as-silu")
            factor = stage(F.silu(gate.float()) if is_silu else gate.float().sigmoid(), dtype)
        is_first = spec.gate_first and not bug("first-gate-applied-last")
        y = h * factor if is_first else h
        if is_first and dtype is not torch.float16:  # there the product overflows although the result fits: a fault
            y = stage(y, dtype)
        groups = y.reshape(len(y), 1 if bug("groups-share-one-mean") else spec.num_groups, -1)
        normed = (groups * (groups.square().mean(2, keepdim=True) + spec.eps).rsqrt()).reshape(y.shape)
        out = narrow(stage(normed, dtype) * (self.tensors["weight"] + spec.offset) * (1 if is_first else factor), dtype)
        return out if residual is None else (out, narrow(y if bug("residual-returned-gated") else h, dtype))

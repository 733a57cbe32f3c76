"""Expert-parallel dispatch and combine, over a gloo process group."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hal_backends._stand_in_kit.checks import HALF, absent, check, garbage, in_range, one_of, require

from ._sdk import EXCEPT_310P, OPS, Ascend

# The bookkeeping is opaque: this keeps it from passing for an index.
_DISGUISE = 0x2A000000
_MAX_PAIRS = 512 * 16
_MB = 1 << 20
_A2_RANKS = (*range(1, 9), 16, 32, 64, 128, 256)


@dataclass
class _Communicator:
    backend: Any
    buffer_bytes: int
    # Gloo numbers a group's collectives, so one that did not come from here shows as a gap.
    collectives: int
    global_bs: int | None = None

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, joined along the first axis."""
        alone = self.backend._get_sequence_number_for_group() == self.collectives
        require(alone, "another collective has used this communicator; dispatch and combine need one of their own")
        raw = tensor.contiguous().view(torch.uint8)
        parts = [torch.empty_like(raw) for _ in range(self.backend.size())]
        self.backend.allgather([parts], [raw]).wait()
        self.collectives = self.backend._get_sequence_number_for_group()
        return torch.cat(parts).view(tensor.dtype)


def name_communicators(sdk: Ascend) -> None:
    def get_hccl_comm_name(backend: Any, rank: int) -> str:
        for name, communicator in sdk.communicators.items():
            if communicator.backend is backend:
                return name
        name, size = f"group_name_{len(sdk.communicators)}", int(os.environ.get("HCCL_BUFFSIZE", "200")) * _MB
        sdk.communicators[name] = _Communicator(backend, size, backend._get_sequence_number_for_group())
        return name

    if dist.is_available() and dist.is_gloo_available():
        sdk.add_attribute(dist.ProcessGroupGloo, "get_hccl_comm_name", get_hccl_comm_name)


def _communicator(sdk: Ascend, name: str, world: int, rank: int, global_bs: int) -> _Communicator:
    require(name in sdk.communicators, f"group_ep is {name!r}, which get_hccl_comm_name did not return")
    group: _Communicator = sdk.communicators[name]
    require((group.backend.size(), group.backend.rank()) == (world, rank), "ep_world_size or ep_rank_id is wrong")
    require(group.global_bs in (None, global_bs), f"global_bs is {global_bs}; other layers gave {group.global_bs}")
    group.global_bs = global_bs
    return group


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def _require_a3_buffer(group: _Communicator, tokens: int, experts: int, k: int, hidden: int) -> None:
    sent, returned = _round_up(_round_up(2 * hidden, 32) + 64, 512), _round_up(2 * hidden, 512)
    needed = 2 * tokens * (experts * sent + (k + 1) * returned)
    require(needed <= group.buffer_bytes, f"HCCL_BUFFSIZE is too small: {-(-needed // _MB)} MB are needed")


def _overrun_a2_buffer(group: _Communicator, senders: Tensor, hidden: int) -> Tensor:
    """Which of the received rows lie beyond their sender's share of the buffer. A2 only logs that it is too small."""
    world = group.backend.size()
    share = (group.buffer_bytes // 2 - 2 * _MB) // (world * 2 * hidden)
    arrivals = torch.nn.functional.one_hot(senders, world).cumsum(0)
    return arrivals.gather(1, senders[:, None])[:, 0] > share


def _active_pairs(expert_ids: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return torch.ones_like(expert_ids, dtype=torch.bool)
    check("x_active_mask", mask, torch.bool, expert_ids.shape[:1])
    require((mask[1:] <= mask[:-1]).all(), "in x_active_mask, the active tokens must come first")
    return mask[:, None].expand_as(expert_ids)


@OPS.op("npu_moe_distribute_dispatch", chips=EXCEPT_310P)
@OPS.op(chips=EXCEPT_310P)
def npu_moe_distribute_dispatch_v2(
    sdk: Ascend,
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    scales: Tensor | None = None,
    x_active_mask: Tensor | None = None,
    expert_scales: Tensor | None = None,
    quant_mode: int = 0,
    global_bs: int = 0,
    expert_token_nums_type: int = 1,
    comm_alg: str = "",
) -> tuple[Tensor, ...]:
    tokens, hidden = check("x", x, HALF, (None, None)).shape
    k = check("expert_ids", expert_ids, torch.int32, (tokens, None)).shape[1]
    narrow = sdk.readings["hccl_limits"] == "narrow"
    most_tokens, most_k = 256 if narrow else 512, 12 if narrow and sdk.chip != "a2" else 16
    require(
        1 <= tokens <= most_tokens and k <= most_k, f"1 to {most_tokens} tokens, with at most {most_k} experts each"
    )
    fits = hidden <= 7168 if sdk.chip == "a2" else 1024 <= hidden <= 8192
    require(fits and hidden % 32 == 0, "the hidden size must be a multiple of 32: to 7168 on A2, 1024 to 8192 on A3")
    require(moe_expert_num <= 1024 and moe_expert_num % ep_world_size == 0, "at most 1024 experts, divided evenly")
    require(ep_world_size in (_A2_RANKS if sdk.chip == "a2" else range(1, 769)), f"{ep_world_size} ranks are refused")
    one_of("comm_alg", comm_alg, ("", "fullmesh" if sdk.chip == "a2" else "fullmesh_v1"))
    if sdk.chip == "a3":
        absent(expert_scales=expert_scales)
    one_of("quant_mode", quant_mode, (0, 2))
    one_of("expert_token_nums_type", expert_token_nums_type, (0, 1))
    if expert_scales is not None:
        check("expert_scales", expert_scales, torch.float32, (tokens, k))
    if scales is not None:
        require(quant_mode == 2, "scales need quant_mode=2")
        check("scales", scales, torch.float32, (moe_expert_num, hidden))
    active = _active_pairs(expert_ids, x_active_mask)
    chosen = in_range("expert_ids", expert_ids[active[:, 0]], moe_expert_num).sort().values
    require((chosen[:, 1:] != chosen[:, :-1]).all(), "expert_ids must be distinct within a row")

    group = _communicator(sdk, group_ep, ep_world_size, ep_rank_id, global_bs)
    batches = group.gather(torch.tensor([tokens])).tolist()
    # "max T" may be a bound that no rank reaches: vllm-ascend passes one fixed at start-up.
    longest = max(*batches, min(global_bs // ep_world_size, most_tokens))
    allowed = (longest * ep_world_size, *([0] if len(set(batches)) == 1 else []))
    one_of(f"global_bs, for ranks with {batches} tokens,", global_bs, allowed)
    require(len(set(batches)) == 1 or active.all(), "ranks with different token counts may not mask any")
    if sdk.chip != "a2":
        _require_a3_buffer(group, longest, moe_expert_num, k, hidden)
    padding = (0, 0, 0, longest - tokens)
    all_x = group.gather(torch.nn.functional.pad(x, padding))
    ids = group.gather(torch.nn.functional.pad(expert_ids.masked_fill(~active, -1), padding, value=-1)).flatten()

    local = moe_expert_num // ep_world_size
    pairs = (ids.div(local, rounding_mode="floor") == ep_rank_id).nonzero()[:, 0]
    pairs = pairs[ids[pairs].argsort(stable=True)]
    capacity = longest * ep_world_size * min(local, k)
    rows, row_scales = all_x[pairs // k], garbage((capacity,), torch.float32)
    if sdk.chip == "a2":
        rows[_overrun_a2_buffer(group, pairs // (longest * k), hidden)] = torch.nan
    if quant_mode:
        rows, row_scales[: len(pairs)] = sdk.quantise(rows.float() * (1 if scales is None else scales[ids[pairs]]))
    origins = torch.full((capacity,), -1, dtype=torch.int32)
    origins[: len(pairs)] = pairs // (longest * k) * _MAX_PAIRS + pairs % (longest * k)
    counts = torch.bincount(ids[pairs] % local, minlength=local)
    return (
        torch.cat([rows, garbage((capacity - len(rows), hidden), rows.dtype)]),
        row_scales,
        origins ^ _DISGUISE,
        counts if expert_token_nums_type else counts.cumsum(0),
        torch.full((moe_expert_num,), len(pairs) ^ _DISGUISE, dtype=torch.int32),
        garbage((1,), torch.int32),
        garbage((capacity,), torch.float32),
    )


@OPS.op(chips=EXCEPT_310P)
def npu_moe_distribute_combine_v2(
    sdk: Ascend,
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    *,
    x_active_mask: Tensor | None = None,
    expand_scales: Tensor | None = None,
    global_bs: int = 0,
) -> Tensor:
    capacity, hidden = check("expand_x", expand_x, HALF, (None, None)).shape
    tokens, k = check("expert_ids", expert_ids, torch.int32, (None, None)).shape
    check("expert_scales", expert_scales, torch.float32, (tokens, k))
    origins = check("assist_info_for_combine", assist_info_for_combine, torch.int32, (capacity,)) ^ _DISGUISE
    sent = check("ep_send_counts", ep_send_counts, torch.int32, (moe_expert_num,)) ^ _DISGUISE
    require((sent == (origins >= 0).sum()).all(), "assist_info and ep_send_counts must come from one dispatch")
    expected = (global_bs or tokens * ep_world_size) * min(moe_expert_num // ep_world_size, k)
    require(capacity == expected, "global_bs must be what dispatch was given")
    if expand_scales is not None:
        check("expand_scales", expand_scales, torch.float32, (capacity,))
    group = _communicator(sdk, group_ep, ep_world_size, ep_rank_id, global_bs)
    rows, origins = group.gather(expand_x), group.gather(origins)
    mine = origins.div(_MAX_PAIRS, rounding_mode="floor") == ep_rank_id
    returned = garbage((tokens * k, hidden), torch.float32)
    returned[in_range("the dispatched pairs", origins[mine] % _MAX_PAIRS, tokens * k)] = rows[mine].float()
    total = (returned.view(tokens, k, hidden) * expert_scales[..., None]).sum(1)
    return total.masked_fill(~_active_pairs(expert_ids, x_active_mask)[:, :1], torch.nan).to(expand_x.dtype)


@OPS.op(chips=EXCEPT_310P)
def npu_moe_distribute_combine(
    sdk: Ascend,
    expand_x: Tensor,
    expert_ids: Tensor,
    expand_idx: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    **options: Any,
) -> Tensor:
    group = (group_ep, ep_world_size, ep_rank_id, moe_expert_num)
    return npu_moe_distribute_combine_v2(
        sdk, expand_x, expert_ids, expand_idx, ep_send_counts, expert_scales, *group, **options
    )

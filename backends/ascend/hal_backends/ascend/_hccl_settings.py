"""Whether HCCL's environment variables leave room for dispatch and combine, by the formulas of their manual.

A2 runs the ops in a buffer that is too small, with no error, and a small round trip would not overrun it.
"""

import os

from hal import MoESpec

_MIB = 1 << 20
_DEFAULT_BUFFER = "200"
_HIERARCHY_RANKS = (16, 32, 64)


def settings_problem(chip: str, spec: MoESpec) -> str | None:
    if _is_hierarchical(chip) and spec.ep_size not in _HIERARCHY_RANKS:
        return f"HCCL_INTRA_PCIE_ENABLE=1 with HCCL_INTRA_ROCE_ENABLE=0 takes 16, 32 or 64 ranks, not {spec.ep_size}"
    given, needed = os.environ.get("HCCL_BUFFSIZE", _DEFAULT_BUFFER), buffer_size(chip, spec)
    if not given.isdecimal() or int(given) < needed:
        return f"HCCL_BUFFSIZE is {given}; set it to {needed} or more on every rank, or lower max_tokens"
    return None


def buffer_size(chip: str, spec: MoESpec) -> int:
    """In MiB, for a full batch on every rank that all goes to one."""
    experts, tokens, ranks = spec.experts, spec.max_tokens or 0, spec.ep_size
    local, row = experts.num_experts // ranks, experts.hidden_size * experts.dtype.itemsize
    if chip == "a3":
        dispatched = local * tokens * ranks * _round_up(_round_up(row, 32) + 64, 512)
        size = 2 * (dispatched + (experts.top_k + 1) * tokens * _round_up(row, 512))
    elif _is_hierarchical(chip):
        batch = _round_up(tokens * (row + 16 * _round_up(experts.top_k, 8)), 512)
        size = (experts.num_experts + ranks // 4) * batch + 8 * _MIB
    else:
        size = 2 * (tokens * ranks * min(local, experts.top_k) * row + 2 * _MIB)
    return _round_up(size, _MIB) // _MIB


def _is_hierarchical(chip: str) -> bool:
    links = os.environ.get("HCCL_INTRA_PCIE_ENABLE"), os.environ.get("HCCL_INTRA_ROCE_ENABLE")
    return chip == "a2" and links == ("1", "0")


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step

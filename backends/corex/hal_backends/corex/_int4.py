"""Int4 experts, through the grouped matmuls for AWQ's packing."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hal_backends.corex._experts import CAPTURED_INDEX, STAGES, HalfActivations, Sorting

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the column that each nibble of a word holds, from the lowest
_MIDDLE, _BEYOND_4_BITS = 8, 16


@dataclass(frozen=True)
class _Term:
    """Scales [E, groups, out] and packed zero points, of which a matrix is the sum of one or two."""

    scales: Tensor
    zeros: Tensor


class Int4Experts(HalfActivations):
    needs: tuple[str, ...] = (*STAGES, "moe_expand_input", "moe_w4a16_group_gemm", "silu_and_mul")

    def prepare(self) -> None:
        super().prepare()
        self._codes: dict[str, Tensor] = {}
        self._terms: dict[str, list[_Term]] = {}
        for name in ("w13", "w2"):
            codes = self.tensors.pop(name)
            self._codes[name] = packed = codes.new_empty(
                self.count, 2 * codes.shape[2], codes.shape[1] // 8, dtype=torch.int32
            )
            for expert in range(self.count):  # one at a time, since unpacked codes take twice the room
                packed[expert] = _to_awq(_split_nibbles(codes[expert]))
            # The op shares this copy if it has the op's dtype.
            scales = self.tensors[f"{name}_scale"] = self.tensors[f"{name}_scale"].mT.contiguous().mT
            self._terms[name] = _terms(scales.to(self.spec.dtype), self.tensors.get(f"{name}_zero"))

    def weights(self) -> dict[str, Tensor]:
        codes = {name: torch.stack([_join_nibbles(_from_awq(w)) for w in words]) for name, words in self._codes.items()}
        return self.tensors | codes

    def matmul(self, rows: Tensor, name: str, sorting: Sorting, scatter: Tensor | None) -> Tensor:
        first, *others = (self._product(rows, name, term, sorting, scatter) for term in self._terms[name])
        return sum(others, first)

    def _product(self, rows: Tensor, name: str, term: _Term, sorting: Sorting, scatter: Tensor | None) -> Tensor:
        assert self.spec.quant
        arguments = {
            "input": rows,
            "weight": self._codes[name],
            "w_scales": term.scales,
            "w_zeros": term.zeros,
            "quant_type": "awq",
            "group_size": self.spec.quant.group_size,
            "dst_to_src": scatter,
            "format": "NN",
            "tokens_per_experts_gpu": sorting.counts,
        }
        if sorting.captured:
            return self.sdk.moe_w4a16_group_gemv(**arguments)
        out = rows.new_empty(sorting.result_rows(scatter), term.scales.shape[2])
        self.sdk.moe_w4a16_group_gemm(tokens_per_experts=sorting.host_counts, output=out, **arguments)
        return out


class CapturableInt4Experts(Int4Experts):
    needs = (*Int4Experts.needs, CAPTURED_INDEX, "moe_w4a16_group_gemv")


def _terms(scales: Tensor, zeros: Tensor | None) -> list[_Term]:
    """From [E, out, groups] tensors.

    GPTQ can store a zero point of 16, which the op's 4 bits cannot. There a second product over the same codes makes
    up the difference: (code - 16) * s is (code - 8) * 2s + (code - 0) * -s.
    """
    if zeros is None:
        zeros = torch.full_like(scales, _MIDDLE, dtype=torch.uint8)
    pairs = [(scales, zeros)]
    if (beyond := zeros == _BEYOND_4_BITS).any():
        pairs = [
            (torch.where(beyond, 2 * scales, scales), zeros.masked_fill(beyond, _MIDDLE)),
            (torch.where(beyond, -scales, 0), torch.zeros_like(zeros)),
        ]
    return [_Term(scale.mT.contiguous(), _to_awq(zero)) for scale, zero in pairs]


def _to_awq(codes: Tensor) -> Tensor:
    """Uint8 [..., out, in], a code each, to int32 [..., in, out / 8]."""
    ordered = codes.mT.unflatten(-1, (-1, 8))[..., _AWQ_ORDER].flatten(-2)
    return _join_nibbles(ordered).contiguous().view(torch.int32)


def _from_awq(words: Tensor) -> Tensor:
    columns = [_AWQ_ORDER.index(column) for column in range(8)]
    return _split_nibbles(words.view(torch.uint8)).unflatten(-1, (-1, 8))[..., columns].flatten(-2).mT


def _split_nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def _join_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4

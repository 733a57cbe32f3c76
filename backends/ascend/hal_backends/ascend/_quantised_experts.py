"""The experts in each compressed weight format that the grouped matmuls take."""

from typing import Any

import torch
from torch import Tensor

from hal_backends._adapter_kit.moe import zero_row_scales
from hal_backends.ascend._experts import ArgsortExperts, RoutingV2Experts, TiledExperts
from hal_backends.ascend._matmul import from_nz, grouped_matmul, to_nz, weight_scale

_DYNAMIC_INT8 = 1
_INT4_MIDDLE = 8
_BOTH_SIGN_BITS = 0x88  # flipping a nibble's top bit turns a code from 0 to 15 into code - 8, in two's complement
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP8_RUN = 128


class Int8Experts(TiledExperts, RoutingV2Experts):
    needs = (
        "npu_moe_init_routing_v2",
        "npu_dynamic_quant",
        "npu_format_cast",
        "npu_grouped_matmul",
        "npu_dequant_swiglu_quant",
        "npu_moe_token_unpermute",
    )

    def prepare(self) -> None:
        super().prepare()
        self.operands["w2"]["scale"] = weight_scale(self.tensors["w2_scale"], self.spec.dtype)
        self.takes_sorted_rows = "w13_smooth" not in self.tensors  # the routing op applies that

    def run_pairs(self, x: Tensor, local: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        codes, index, counts, scales = self.sort(
            x, local, quant_mode=_DYNAMIC_INT8, scale=self.tensors.get("w13_smooth")
        )
        ends = counts.cumsum(0)
        return self._from_codes(codes, scales, counts, ends), index, ends

    def feed_forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        codes, scales = self.sdk.npu_dynamic_quant(rows)
        return self._from_codes(codes, scales, torch.cat([ends[:1], ends[1:] - ends[:-1]]), ends)

    def _from_codes(self, codes: Tensor, scales: Tensor, counts: Tensor, ends: Tensor) -> Tensor:
        hidden, scales = self.sdk.npu_dequant_swiglu_quant(
            grouped_matmul(self.sdk, codes, ends=ends, dtype=torch.int32, **self.operands["w13"]),
            weight_scale=self.tensors["w13_scale"],
            activation_scale=zero_row_scales(scales),
            quant_scale=self.tensors.get("w2_smooth"),
            group_index=counts,
            activate_left=True,
            quant_mode=_DYNAMIC_INT8,
        )
        operands = self.operands["w2"] | {"per_token_scale": zero_row_scales(scales)}
        return grouped_matmul(self.sdk, hidden, ends=ends, dtype=self.spec.dtype, **operands)


class ArgsortInt8Experts(ArgsortExperts):
    """310P's op quantises the rows itself, and takes weights as [E, out, in]."""

    needs = ("npu_format_cast", "npu_quant_grouped_matmul_dequant", "npu_swiglu")

    def pack(self, name: str) -> dict[str, Any]:
        return {"weight": to_nz(self.plugin, self.tensors.pop(name))}

    def unpack(self, name: str) -> dict[str, Tensor]:
        return {name: from_nz(self.plugin, self.operands[name]["weight"])}

    def project(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        return self.sdk.npu_quant_grouped_matmul_dequant(
            rows, self.operands[name]["weight"], self.tensors[f"{name}_scale"], ends, quant_mode="pertoken"
        )


class Int4Experts(RoutingV2Experts):
    """The op computes (code + offset) * scale, from [E, in, out / 8] words of eight signed codes, the first lowest.

    `npu_convert_weight_to_int4pack` makes the same words, but on the host and from 32 bits a code.
    """

    def pack(self, name: str) -> dict[str, Any]:
        dtype, scale = self.spec.dtype, self.tensors[f"{name}_scale"]
        if scale.dtype is dtype:
            del self.tensors[f"{name}_scale"]
        zero = self.tensors.pop(f"{name}_zero", None)
        offset = torch.zeros_like(scale, dtype=dtype) if zero is None else _INT4_MIDDLE - zero.to(dtype)
        codes = _transpose_nibbles(self.tensors.pop(name)).bitwise_xor_(_BOTH_SIGN_BITS)
        return {
            "weight": codes.view(torch.int32),
            "antiquant_scale": scale.to(dtype).mT.contiguous(),
            "antiquant_offset": offset.mT.contiguous(),
        }

    def unpack(self, name: str) -> dict[str, Tensor]:
        operands = self.operands[name]
        tensors = {
            name: _transpose_nibbles(operands["weight"].view(torch.uint8)).bitwise_xor_(_BOTH_SIGN_BITS),
            f"{name}_scale": self.tensors.get(f"{name}_scale", operands["antiquant_scale"].mT),
        }
        if f"{name}_zero" in self.given:
            tensors[f"{name}_zero"] = (_INT4_MIDDLE - operands["antiquant_offset"].mT).to(torch.uint8)
        return tensors


class Mxfp4Experts(RoutingV2Experts):
    """No op undoes its packing, so the codes as they were given stay in the host's memory for `weights`."""

    needs = (*RoutingV2Experts.needs, "npu_format_cast", "npu_convert_weight_to_int4pack")

    def prepare(self) -> None:
        self._host_codes: dict[str, Tensor] = {}
        super().prepare()

    def pack(self, name: str) -> dict[str, Any]:
        codes = self.tensors.pop(name)
        self._host_codes[name] = codes.cpu()
        table = torch.tensor([*_E2M1_MAGNITUDES, *(-value for value in _E2M1_MAGNITUDES)], device=self.device)
        experts, rows, columns = codes.shape
        values = table.new_empty(experts, 2 * columns, rows)
        for expert, packed in zip(values, codes, strict=True):
            expert.copy_(table[_nibbles(packed).long()].T)
        tiled = to_nz(self.plugin, values, customize_dtype=self.spec.dtype)
        return {
            "weight": self.sdk.npu_convert_weight_to_int4pack(tiled),
            "antiquant_scale": self.tensors.pop(f"{name}_scale").mT.contiguous(),
        }

    def unpack(self, name: str) -> dict[str, Tensor]:
        scale = self.operands[name]["antiquant_scale"].mT
        return {name: self._host_codes[name].to(self.device), f"{name}_scale": scale}


class _Fp8Experts(RoutingV2Experts):
    def pack(self, name: str) -> dict[str, Any]:
        return {"weight": self.tensors.pop(name).contiguous().view(torch.float8_e4m3fn).mT}

    def unpack(self, name: str) -> dict[str, Tensor]:
        return {name: self.operands[name]["weight"].mT.view(torch.uint8)}


class RowFp8Experts(_Fp8Experts):
    """Rows keep their 16 bits. One scale for a matrix is repeated for each of its rows."""

    def pack(self, name: str) -> dict[str, Any]:
        experts, rows, _ = self.tensors[name].shape
        scale = self.tensors[f"{name}_scale"].view(experts, -1).expand(experts, rows)
        return super().pack(name) | {"antiquant_scale": scale.to(self.spec.dtype).contiguous()}


class BlockFp8Experts(_Fp8Experts):
    needs = (*RoutingV2Experts.needs, "npu_dynamic_block_quant")

    def pack(self, name: str) -> dict[str, Any]:
        return super().pack(name) | {"scale": self.tensors[f"{name}_scale"].mT}

    def project(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        codes, scales = self.sdk.npu_dynamic_block_quant(
            rows, dst_type=torch.float8_e4m3fn, row_block_size=1, col_block_size=_FP8_RUN
        )
        # The manual does not say what a run of zeros gives, and its formula divides 0 by 0.
        scales = zero_row_scales(scales)
        codes.view(torch.uint8).unflatten(1, (-1, _FP8_RUN)).masked_fill_(scales[:, :, None] == 0, 0)
        operands = self.operands[name] | {"per_token_scale": scales}
        return grouped_matmul(self.sdk, codes, ends=ends, dtype=rows.dtype, **operands)


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed % 16, packed // 16], -1).flatten(-2)


def _transpose_nibbles(packed: Tensor) -> Tensor:
    """[E, a, b / 2] to [E, b, a / 2]. Experts take turns, since unpacked codes need twice the memory."""
    experts, rows, columns = packed.shape
    transposed = packed.new_empty(experts, 2 * columns, rows // 2)
    for target, source in zip(transposed, packed, strict=True):
        codes = _nibbles(source).T
        target.copy_(codes[:, ::2] + 16 * codes[:, 1::2])
    return transposed

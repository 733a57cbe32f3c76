"""Floats of 8 and 4 bits, held in uint8 and worked on with plain ops, so that no device needs a dtype for them."""

from dataclasses import dataclass

import torch
from torch import Tensor

_MANTISSA_BITS, _BIAS, _EXPONENT_MASK = 23, 127, 0x7F800000  # of float32


@dataclass(frozen=True)
class SmallFloat:
    """A sign, an exponent and a mantissa, with subnormals and no infinity. Rounding saturates, with ties to even."""

    exponent_bits: int
    mantissa_bits: int
    largest: float

    def round(self, x: Tensor) -> Tensor:
        """The nearest values to a float32 tensor, as float32."""
        x = x.clamp(-self.largest, self.largest)
        step = self._binade(x) * 2.0**-self.mantissa_bits
        return x.div_(step).round_().mul_(step)

    def encode(self, x: Tensor) -> Tensor:
        """The codes of the nearest values to a float32 tensor."""
        magnitude = x.abs().clamp_(max=self.largest)
        binade = self._binade(magnitude)
        steps = magnitude.div_(binade).mul_(2**self.mantissa_bits).round_().to(torch.int32)
        exponent = binade.view(torch.int32).bitwise_right_shift_(_MANTISSA_BITS - self.mantissa_bits)
        codes = steps.add_(exponent).sub_((_BIAS + self._least_exponent) << self.mantissa_bits)
        return codes.to(torch.uint8).add_((x < 0).view(torch.uint8), alpha=self._sign)

    def decode(self, codes: Tensor) -> Tensor:
        return look_up(self.table(codes.device), codes)

    def table(self, device: torch.device) -> Tensor:
        """Each code's value. It is worked out on the device, since a copy from the host cannot be captured."""
        codes = torch.arange(self._sign, dtype=torch.int32, device=device)
        rebias = (_BIAS + self._least_exponent - 1) << _MANTISSA_BITS
        normal = (codes * 2 ** (_MANTISSA_BITS - self.mantissa_bits) + rebias).view(torch.float32)
        subnormal = codes.float() * 2.0 ** (self._least_exponent - self.mantissa_bits)
        magnitudes = torch.where(codes < 2**self.mantissa_bits, subnormal, normal)
        return torch.cat([magnitudes, -magnitudes])

    @property
    def _sign(self) -> int:
        return 1 << (self.exponent_bits + self.mantissa_bits)

    @property
    def _least_exponent(self) -> int:
        return 2 - (1 << (self.exponent_bits - 1))

    def _binade(self, x: Tensor) -> Tensor:
        """The power of two at or below each magnitude. Subnormals share the steps of the least normal values."""
        return (x.view(torch.int32) & _EXPONENT_MASK).view(torch.float32).clamp_(min=2.0**self._least_exponent)


E4M3 = SmallFloat(4, 3, largest=448.0)
E2M1 = SmallFloat(2, 1, largest=6.0)


def decode_e8m0(codes: Tensor) -> Tensor:
    """2^(code - 127). Code 0 is a subnormal of float32."""
    bits = codes.to(torch.int32) * 2**_MANTISSA_BITS
    return bits.clamp_(min=2 ** (_MANTISSA_BITS - 1)).view(torch.float32)


def encode_e8m0(x: Tensor) -> Tensor:
    """The least normal power of two that is at least each element of a float32 tensor, which has no negative one."""
    exponent = (x.view(torch.int32) + (2**_MANTISSA_BITS - 1)) >> _MANTISSA_BITS
    return exponent.clamp_(1, 254).to(torch.uint8)


def look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.index_select(0, codes.flatten().to(torch.int32)).view(*codes.shape, *table.shape[1:])


def pack_nibbles(codes: Tensor) -> Tensor:
    """Two uint8 codes in each byte, with the even column in the low nibble."""
    return torch.add(codes[..., ::2], codes[..., 1::2], alpha=16)


def decode_nibbles(packed: Tensor, table: Tensor) -> Tensor:
    """The values of both codes of each byte, given those of the 16 codes."""
    pairs = torch.stack([table.expand(16, 16), table[:, None].expand(16, 16)], -1)
    return look_up(pairs.view(256, 2), packed).flatten(-2)


def sample_nibbles(noise: Tensor) -> Tensor:
    """Every pair of codes about equally often."""
    return (noise * 4096).remainder(256).clamp(max=255).to(torch.uint8)

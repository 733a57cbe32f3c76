// The 8-bit float of weights and of the KV cache.
#pragma once

#include "vec_lookup.h"

namespace hal {

struct e4m3 { int8_t bits; };

// The bits of an e4m3, moved into a float16, stand for its value over this, subnormals included.
constexpr float kE4M3Factor = 256;

// 2 * kLanes e4m3 as float16. Widening copies the sign into the top bit of the exponent, which the mask clears.
HAL_INLINE UVec e4m3_as_f16(const void* codes) {
  return load_bytes_as_shorts(static_cast<const int8_t*>(codes)) << 7 & 0xbf80bf80u;
}

// The values over kE4M3Factor, which the caller folds into a scale.
HAL_INLINE Vec load(const e4m3* p) {
#if defined(HAL_AVX2)
  const HalfBits wide = HalfBits(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(p))));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  const HalfBits wide = __builtin_convertvector(read<Bytes>(p), HalfBits);
#endif
  f16 halves[kLanes];
  write(halves, wide << 7 & 0xbf80);
  return load(halves);
}

// The code nearest to each lane, in its low byte. Ties go to even, and what is too large to the largest.
HAL_INLINE UVec nearest_e4m3(Vec x) {
  const Vec size = min(abs(x), splat(448));
  const UVec bits = UVec(size), normal = (bits - (120u << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  const UVec subnormal = UVec(size + 0x1p14f) - UVec(splat(0x1p14f));  // the addition rounds to a multiple of 2^-9
  return (size < 0x1p-6f ? subnormal : normal) | (UVec(x) >> 24 & 0x80);
}

}  // namespace hal

// The dot-product instructions on bfloat16 and int8, where the build has them.
//
// With HAL_MODEL_DOTS, scalar models of AVX-512's take their place, so any processor can test the code around them.
#pragma once

#include "vec.h"

#if defined(HAL_AVX512) && defined(__AVX512BF16__) && defined(__AVX512VNNI__)
#define HAL_AVX512_DOTS
#endif
#if defined(HAL_NEON) && defined(__ARM_FEATURE_DOTPROD)
#define HAL_NEON_DOT
#endif
#if defined(HAL_NEON) && defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && defined(__ARM_FEATURE_MATMUL_INT8)
#define HAL_NEON_MATRIX
#endif

namespace hal {

#if defined(HAL_AVX512_DOTS) || defined(HAL_NEON_MATRIX) || defined(HAL_MODEL_DOTS)
constexpr bool kHasBFloat16Dot = true;
#else
constexpr bool kHasBFloat16Dot = false;
#endif
#if defined(HAL_AVX512_DOTS) || defined(HAL_NEON_DOT) || defined(HAL_MODEL_DOTS)
constexpr bool kHasInt8Dot = true;
#else
constexpr bool kHasInt8Dot = false;
#endif
#if defined(HAL_NEON)
constexpr bool kInt8DotIsUnsigned = false;
#else
constexpr bool kInt8DotIsUnsigned = true;  // in its first operand
#endif

// The models follow the pseudocode in Intel's manual.
namespace model {

HAL_INLINE float flush(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

// vdpbf16ps: two fused multiply-adds, the high halves first. Subnormal operands and results count as zero.
__attribute__((noinline)) inline Vec dot_bf16(Vec sum, UVec a, UVec b) {
  const Vec a_high = Vec(a & 0xffff0000u), b_high = Vec(b & 0xffff0000u), a_low = Vec(a << 16), b_low = Vec(b << 16);
  for (int i = 0; i < kLanes; i++) {
    const float partial = flush(__builtin_fmaf(flush(a_high[i]), flush(b_high[i]), flush(sum[i])));
    sum[i] = flush(__builtin_fmaf(flush(a_low[i]), flush(b_low[i]), partial));
  }
  return sum;
}

// vcvtne2ps2bf16: to nearest even, with subnormals as zero and NaN made quiet.
__attribute__((noinline)) inline UVec narrow_to_bf16(Vec low, Vec high) {
  uint16_t halves[2 * kLanes];
  for (int i = 0; i < 2 * kLanes; i++) {
    const float x = flush(i < kLanes ? low[i] : high[i - kLanes]);
    const uint32_t bits = read<uint32_t>(&x);
    halves[i] = x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40;
  }
  return read<UVec>(halves);
}

// vpdpbusd: four products of an unsigned and a signed byte. The sum wraps.
__attribute__((noinline)) inline IVec dot_int8(IVec sum, UVec a, UVec b) {
  for (int i = 0; i < kLanes; i++)
    for (int shift = 0; shift < 32; shift += 8)
      sum[i] = int32_t(uint32_t(sum[i]) + uint32_t(uint8_t(a[i] >> shift) * int8_t(b[i] >> shift)));
  return sum;
}

}  // namespace model

// On x86 these are assembly, which GCC neither reorders nor gives another register for the result. With intrinsics it
// does both, and a tile that fills the registers then spills.

HAL_INLINE Vec dot_float(Vec sum, Vec a, Vec b) {
#if defined(HAL_AVX2) || defined(HAL_AVX512)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return fma(a, b, sum);
#endif
}

// Each lane adds the products of its two bfloat16. Subnormals count as zero.
HAL_INLINE Vec dot_bf16(Vec sum, UVec a, UVec b) {
#if defined(HAL_AVX512_DOTS)
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif defined(HAL_NEON_MATRIX)
  return vbfdotq_f32(sum, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
#else
  return model::dot_bf16(sum, a, b);
#endif
}

// The elements of `low` and then of `high`, rounded to bfloat16.
HAL_INLINE UVec narrow_to_bf16(Vec low, Vec high) {
#if defined(HAL_AVX512_DOTS)
  return UVec(_mm512_cvtne2ps_pbh(high, low));
#elif defined(HAL_NEON_MATRIX)
  return vreinterpretq_u32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high));
#else
  return model::narrow_to_bf16(low, high);
#endif
}

// Each lane adds the products of its four bytes. Those of `b` are signed.
HAL_INLINE IVec dot_int8(IVec sum, UVec a, UVec b) {
#if defined(HAL_AVX512_DOTS)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif defined(HAL_NEON_DOT)
  return vdotq_s32(sum, vreinterpretq_s8_u32(a), vreinterpretq_s8_u32(b));
#else
  return model::dot_int8(sum, a, b);
#endif
}

// Each lane adds the products of its two int16, which hold int8 values.
HAL_INLINE IVec dot_int16(IVec sum, UVec a, UVec b) {
#if defined(HAL_AVX2) || defined(HAL_AVX512)
  IVec products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(a), "v"(b));
  return sum;
#elif defined(HAL_NEON)
  return vpadalq_s16(sum, vmulq_s16(vreinterpretq_s16_u32(a), vreinterpretq_s16_u32(b)));
#else
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  const IVec products = IVec(Shorts(a) * Shorts(b));  // each at most 128 * 127, which int16 holds
  return sum + (products >> 16) + (IVec(UVec(products) << 16) >> 16);
#endif
}

// Each lane is the sum of eight products of bytes: four of `a` and `b`, and four of `c` and `d`. Those of `a` and `c`
// lie in [0, 32), so that 16 bits hold four products.
HAL_INLINE IVec dot_levels(UVec a, UVec b, UVec c, UVec d) {
  if constexpr (kHasInt8Dot) return dot_int8(dot_int8(IVec{}, a, b), c, d);
#if defined(HAL_AVX512)
  const __m512i first = _mm512_maddubs_epi16(__m512i(a), __m512i(b));
  const __m512i second = _mm512_maddubs_epi16(__m512i(c), __m512i(d));
  return IVec(_mm512_madd_epi16(_mm512_add_epi16(first, second), _mm512_set1_epi16(1)));
#elif defined(HAL_AVX2)
  const __m256i first = _mm256_maddubs_epi16(__m256i(a), __m256i(b));
  const __m256i second = _mm256_maddubs_epi16(__m256i(c), __m256i(d));
  return IVec(_mm256_madd_epi16(_mm256_add_epi16(first, second), _mm256_set1_epi16(1)));
#else
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  auto pairs = [](UVec levels, UVec bytes) {
    const Shorts low_bytes = Shorts(bytes << 8 & 0xff00ff00u) >> 8;
    return (Shorts(levels) & 0xff) * low_bytes + (Shorts(levels) >> 8) * (Shorts(bytes) >> 8);
  };
  const IVec sums = IVec(pairs(a, b) + pairs(c, d));
  return (sums >> 16) + (IVec(UVec(sums) << 16) >> 16);
#endif
}

#if defined(HAL_NEON_MATRIX)
// Each half of `a` and of `b` is a row. Lane 2 * i + j adds the dot product of a's row i with b's row j.
HAL_INLINE Vec dot_rows_bf16(Vec sum, UVec a, UVec b) {
  return vbfmmlaq_f32(sum, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
}
HAL_INLINE IVec dot_rows_int8(IVec sum, UVec a, UVec b) {
  return vmmlaq_s32(sum, vreinterpretq_s8_u32(a), vreinterpretq_s8_u32(b));
}
#endif

}  // namespace hal

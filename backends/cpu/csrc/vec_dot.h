// One step of a dot product for each kind of weight.
//
// A step covers kStep columns in kParts vectors. `weights` widens one part in registers, `inputs` loads the matching
// part of a prepared row, and `add` accumulates their products.
#pragma once

#include "vec.h"

namespace hal {

// float32, float16 and int8 weights against float32 inputs.
template <class T> struct FloatDot {
  using Weight = T;
  using Value = float;
  using Sum = Vec;
  static constexpr int kParts = 2, kStep = kParts * kLanes;
  static HAL_INLINE Vec weights(const T* p, int part) { return load(p + part * kLanes); }
  static HAL_INLINE Vec inputs(const float* p, int part) { return load(p + part * kLanes); }
  static HAL_INLINE Vec add(Vec sum, Vec w, Vec x) { return fma(w, x, sum); }
};

// A vector of bfloat16 widens with one shift (the even columns) and one mask (the odd ones).
// Inputs hold each step's even columns first.
struct BFloat16Dot : FloatDot<bf16> {
  static HAL_INLINE Vec weights(const bf16* p, int part) {
    UVec pairs = read<UVec>(p);
#if defined(HAL_AVX2)
    static const UVec high_halves = UVec{} + 0xffff0000u;  // read from memory: no register is free
    if (part == 0) asm volatile("vpslld $16, %0, %0" : "+x"(pairs));
    else asm volatile("vpand %1, %0, %0" : "+x"(pairs) : "m"(high_halves));
    return Vec(pairs);
#else
    return Vec(part == 0 ? pairs << 16 : pairs & 0xffff0000u);
#endif
  }
};

// int8 weights against inputs quantised to int8 and held as int16. Products go straight to int32, so none saturates.
struct IntegerDot {
  using Weight = int8_t;
  using Value = int16_t;
  using Sum = IVec;
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  static constexpr int kParts = kLanes == 16 ? 1 : 2, kStep = kParts * 2 * kLanes;

  static HAL_INLINE Shorts weights(const int8_t* p, int part) {
    p += part * 2 * kLanes;
#if defined(HAL_AVX512)
    return Shorts(_mm512_cvtepi8_epi16(read<__m256i>(p)));
#elif defined(HAL_AVX2)
    return Shorts(_mm256_cvtepi8_epi16(read<__m128i>(p)));
#elif defined(HAL_NEON)
    return vmovl_s8(vld1_s8(p));
#else
    using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
    return __builtin_convertvector(read<Bytes>(p), Shorts);
#endif
  }
  static HAL_INLINE Shorts inputs(const int16_t* p, int part) { return read<Shorts>(p + part * 2 * kLanes); }
  static HAL_INLINE IVec add(IVec sum, Shorts w, Shorts x) {
#if defined(HAL_AVX512)
    return sum + IVec(_mm512_madd_epi16(__m512i(w), __m512i(x)));
#elif defined(HAL_AVX2)
    return sum + IVec(_mm256_madd_epi16(__m256i(w), __m256i(x)));
#elif defined(HAL_NEON)
    return vmlal_high_s16(vmlal_s16(sum, vget_low_s16(w), vget_low_s16(x)), w, x);
#else
    IVec products = IVec(w * x);  // each at most 128 * 127, which int16 holds
    return sum + (products >> 16) + (IVec(UVec(products) << 16) >> 16);
#endif
  }
};

using Quad = float __attribute__((vector_size(16)));

// The sums of four vectors' lanes, each added up in the same order.
HAL_INLINE Quad sum_lanes(Vec a, Vec b, Vec c, Vec d) {
#if defined(HAL_AVX2) || defined(HAL_AVX512)
#if defined(HAL_AVX512)
  auto half = [](Vec x) { return read<__m256>(&x) + _mm512_extractf32x8_ps(x, 1); };
#else
  auto half = [](Vec x) { return __m256(x); };
#endif
  auto pairs = [](__m256 x, __m256 y) { return _mm256_shuffle_ps(x, y, 0x88) + _mm256_shuffle_ps(x, y, 0xdd); };
  __m256 sums = pairs(pairs(half(a), half(b)), pairs(half(c), half(d)));
  return _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
#elif defined(HAL_NEON)
  return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
#else
  return Quad{reduce_sum(a), reduce_sum(b), reduce_sum(c), reduce_sum(d)};
#endif
}

}  // namespace hal

// A thin vector wrapper. Kernels are written once against `Vec` and compiled for each instruction set.
// Arithmetic, comparisons and `mask ? a : b` are the compiler's own vector operators; intrinsics appear only
// where those give poor code.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(HAL_PLAIN)
// Generic vectors only. Tests set HAL_LANES=16 to run the AVX-512 shapes on any processor.
#ifndef HAL_LANES
#define HAL_LANES 4
#endif
#elif defined(__AVX512BW__)
#define HAL_AVX512
#define HAL_LANES 16
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own header
#endif
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__AVX2__)
#define HAL_AVX2
#define HAL_LANES 8
#include <immintrin.h>
#elif defined(__aarch64__)
#define HAL_NEON
#define HAL_LANES 4
#include <arm_neon.h>
#else
#error "define HAL_PLAIN, or enable AVX2, AVX-512 or NEON"
#endif

#define HAL_INLINE inline __attribute__((always_inline))
#define HAL_UNROLL _Pragma("GCC unroll 32")

namespace hal {

constexpr int kLanes = HAL_LANES;
#if defined(HAL_NEON) || HAL_LANES == 16
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IVec = int32_t __attribute__((vector_size(4 * kLanes)));  // also the type of a comparison
using UVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfBits = uint16_t __attribute__((vector_size(2 * kLanes)));

struct bf16 { uint16_t bits; };
struct f16 { uint16_t bits; };

constexpr float kInf = __builtin_inff();

// An unaligned read of any plain type.
template <class T> HAL_INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T> HAL_INLINE void write(void* to, T value) { std::memcpy(to, &value, sizeof value); }

HAL_INLINE Vec splat(float x) { return x - Vec{}; }  // x - 0 is exact, so this folds to a broadcast

template <size_t... I> HAL_INLINE IVec iota(std::index_sequence<I...>) { return IVec{int32_t(I)...}; }
HAL_INLINE IVec iota() { return iota(std::make_index_sequence<kLanes>{}); }  // 0, 1, 2, ...

// Keeps `x` in a register, with a value that the compiler cannot know. Without this GCC reloads it for every use.
template <class V> HAL_INLINE void pin([[maybe_unused]] V& x) {
#if defined(HAL_AVX2) || defined(HAL_AVX512)
  asm volatile("" : "+v"(x));
#elif defined(__aarch64__) && HAL_LANES == 4
  asm volatile("" : "+w"(x));
#elif defined(__x86_64__) && HAL_LANES == 4
  asm volatile("" : "+x"(x));
#endif
}

// a * b + c
HAL_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(HAL_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(HAL_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(HAL_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Both return `b` if either is NaN.
HAL_INLINE Vec max(Vec a, Vec b) {
#if defined(HAL_AVX2)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}
HAL_INLINE Vec min(Vec a, Vec b) {
#if defined(HAL_AVX2)
  return _mm256_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}
HAL_INLINE Vec abs(Vec x) { return Vec(UVec(x) & 0x7fffffffu); }

// Lane i takes lane i ^ Distance.
template <int Distance, class V, size_t... I> HAL_INLINE V swap_lanes(V x, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(x, x, (I ^ Distance)...);
#else
  return __builtin_shuffle(x, IVec{int32_t(I ^ Distance)...});
#endif
}

// Elements First, First + 2, ... of `low` followed by `high`.
template <int First, size_t... I> HAL_INLINE Vec every_other(Vec low, Vec high, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(low, high, (2 * I + First)...);
#else
  return __builtin_shuffle(low, high, IVec{int32_t(2 * I + First)...});
#endif
}
template <int First> HAL_INLINE Vec every_other(Vec low, Vec high) {
  return every_other<First>(low, high, std::make_index_sequence<kLanes>{});
}

template <int Distance = kLanes / 2, class V, class Combine> HAL_INLINE auto reduce(V x, Combine combine) {
  x = combine(x, swap_lanes<Distance>(x, std::make_index_sequence<kLanes>{}));
  if constexpr (Distance == 1) return +x[0];
  else return reduce<Distance / 2>(x, combine);
}
HAL_INLINE float reduce_sum(Vec x) { return reduce(x, [](Vec a, Vec b) { return a + b; }); }
HAL_INLINE float reduce_max(Vec x) { return reduce(x, [](Vec a, Vec b) { return max(a, b); }); }

// Loads widen kLanes elements to float32; stores round to nearest even. None needs alignment.

HAL_INLINE Vec load(const float* p) { return read<Vec>(p); }
HAL_INLINE void store(float* p, Vec x) { write(p, x); }

HAL_INLINE UVec load_halves(const void* p) {
#if defined(HAL_AVX512)
  return UVec(_mm512_cvtepu16_epi32(read<__m256i>(p)));
#elif defined(HAL_AVX2)
  return UVec(_mm256_cvtepu16_epi32(read<__m128i>(p)));
#elif defined(HAL_NEON)
  return vmovl_u16(read<uint16x4_t>(p));
#else
  return __builtin_convertvector(read<HalfBits>(p), UVec);
#endif
}
HAL_INLINE void store_halves(void* p, UVec x) {
#if defined(HAL_AVX2)
  write(p, _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
#else
  write(p, __builtin_convertvector(x, HalfBits));
#endif
}

HAL_INLINE Vec load(const bf16* p) { return Vec(load_halves(p) << 16); }
HAL_INLINE void store(bf16* p, Vec x) {
  UVec bits = UVec(x);
  store_halves(p, x == x ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : UVec{} + 0x7fc0);
}

HAL_INLINE Vec load(const f16* p) {
#if defined(HAL_AVX512)
  return _mm512_cvtph_ps(read<__m256i>(p));
#elif defined(HAL_AVX2)
  return _mm256_cvtph_ps(read<__m128i>(p));
#elif defined(HAL_NEON)
  return vcvt_f32_f16(read<float16x4_t>(p));
#else
  UVec half = load_halves(p), shifted = (half & 0x7fff) << 13;
  // The multiplication moves the exponent's bias, for subnormals too.
  UVec magnitude = shifted >= (31u << 23) ? shifted | 0x7f800000u : UVec(Vec(shifted) * 0x1p112f);
  return Vec(magnitude | (half & 0x8000) << 16);
#endif
}
HAL_INLINE void store(f16* p, Vec x) {
#if defined(HAL_AVX512)
  write(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(HAL_AVX2)
  write(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(HAL_NEON)
  write(p, vcvt_f16_f32(x));
#else
  Vec size = abs(x);
  UVec bits = UVec(size);
  UVec normal = (bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  UVec subnormal = UVec(size + 0.5f) - UVec(splat(0.5f));  // the addition rounds to a multiple of 2^-24
  UVec half = size < 0x1p-14f ? subnormal : size < 65520.0f ? normal : UVec{} + 0x7c00;
  store_halves(p, (x == x ? half : UVec{} + 0x7e00) | ((UVec(x) >> 16) & 0x8000));
#endif
}

HAL_INLINE IVec load_bytes(const int8_t* p) {
#if defined(HAL_AVX512)
  return IVec(_mm512_cvtepi8_epi32(read<__m128i>(p)));
#elif defined(HAL_AVX2)
  return IVec(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(p))));
#elif defined(HAL_NEON)
  return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(p)))));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read<Bytes>(p), IVec);
#endif
}
HAL_INLINE Vec load(const int8_t* p) { return __builtin_convertvector(load_bytes(p), Vec); }

// 2 * kLanes int8, as int16.
HAL_INLINE UVec load_bytes_as_shorts(const int8_t* p) {
#if defined(HAL_AVX512)
  return UVec(_mm512_cvtepi8_epi16(read<__m256i>(p)));
#elif defined(HAL_AVX2)
  return UVec(_mm256_cvtepi8_epi16(read<__m128i>(p)));
#elif defined(HAL_NEON)
  return vreinterpretq_u32_s16(vmovl_s8(vld1_s8(p)));
#else
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  return UVec(__builtin_convertvector(read<Bytes>(p), Shorts));
#endif
}

// The low byte of each lane.
HAL_INLINE void store_bytes(void* p, UVec x) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  write(p, __builtin_convertvector(x, Bytes));
}

// Tails are rare, and out of line to keep the loops around them small.
template <class T> __attribute__((noinline)) Vec load_tail(const T* p, int64_t count) {
  T padded[kLanes] = {};
  if (count > 0) std::memcpy(padded, p, count * sizeof(T));
  return load(padded);
}
template <class T> __attribute__((noinline)) void store_tail(T* p, Vec x, int64_t count) {
  T padded[kLanes];
  store(padded, x);
  if (count > 0) std::memcpy(p, padded, count * sizeof(T));
}

// These touch only the first min(remaining, kLanes) elements; the other lanes load as zero.
template <class T> HAL_INLINE Vec load(const T* p, int64_t remaining) {
  return __builtin_expect(remaining >= kLanes, 1) ? load(p) : load_tail(p, remaining);
}
template <class T> HAL_INLINE void store(T* p, Vec x, int64_t remaining) {
  if (__builtin_expect(remaining >= kLanes, 1)) store(p, x);
  else store_tail(p, x, remaining);
}

// `x` in the first `remaining` lanes, `fill` in the others.
HAL_INLINE Vec keep_first(Vec x, int64_t remaining, float fill) {
  return remaining >= kLanes ? x : iota() < int32_t(remaining) ? x : splat(fill);
}

// `x` as it would read back from memory of type T.
template <class T> HAL_INLINE Vec round_to(Vec x) {
  T rounded[kLanes];
  store(rounded, x);
  return load(rounded);
}

template <class From, class To> inline void convert(const From* from, To* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i), count - i);
}

}  // namespace hal

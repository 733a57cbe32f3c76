// Moving values between lanes.
#pragma once

#include "vec.h"

namespace hal {

// `load` for inner loops: bfloat16 takes one byte shuffle here, where `load` takes an extension and a shift.
template <class T> HAL_INLINE Vec widen(const T* p) { return load(p); }
#if defined(HAL_AVX2)
HAL_INLINE Vec widen(const bf16* p) {
  static const UVec order = {0x01008080, 0x03028080, 0x05048080, 0x07068080,
                             0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
  Vec x;
  asm("vbroadcasti128 %1, %0\n\tvpshufb %2, %0, %0"
      : "=&x"(x)
      : "m"(*reinterpret_cast<const char (*)[16]>(p)), "xm"(order));
  return x;
}
#endif

// sum + a * b, with `a` in every lane. AVX2 adds in place: otherwise GCC moves a tile's sums about and spills one.
HAL_INLINE Vec broadcast_fma(Vec sum, float a, Vec b) {
#if defined(HAL_AVX2)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(splat(a)), "x"(b));
  return sum;
#else
  return fma(splat(a), b, sum);
#endif
}

// Zeros that hold no register between uses: AVX2's tallest tile has none to spare.
HAL_INLINE Vec fresh_zeros() {
  Vec zeros{};
#if defined(HAL_AVX2)
  asm volatile("vpxor %0, %0, %0" : "=x"(zeros));
#endif
  return zeros;
}

// Lane i of the result is lane Pick(i) of `a` followed by `b`.
template <int (*Pick)(int), size_t... I> HAL_INLINE Vec shuffle(Vec a, Vec b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick(I)...);
#else
  return __builtin_shuffle(a, b, IVec{Pick(I)...});
#endif
}
template <int (*Pick)(int)> HAL_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<kLanes>{});
}

// Interleaves the low or high halves of each group of four lanes, which every instruction set does in one step.
template <int High> constexpr int zip_quads(int i) { return i / 4 * 4 + High * 2 + i % 4 / 2 + i % 2 * kLanes; }
// Gathers the low or high Size lanes of each group of 2 * Size.
template <int Size, int High>
constexpr int zip_groups(int i) {
  return (i & ~Size) + High * Size + (i & Size ? kLanes : 0);
}

template <int Distance, int (*Low)(int), int (*High)(int)> HAL_INLINE void exchange_rows(Vec (&rows)[kLanes]) {
  HAL_UNROLL for (int i = 0; i < kLanes; i++) {
    if (i & Distance) continue;
    const Vec a = rows[i], b = rows[i | Distance];
    rows[i] = shuffle<Low>(a, b);
    rows[i | Distance] = shuffle<High>(a, b);
  }
}

template <int Size = kLanes / 2> HAL_INLINE void transpose(Vec (&rows)[kLanes]) {
  if constexpr (Size >= 4) {
    exchange_rows<Size, zip_groups<Size, 0>, zip_groups<Size, 1>>(rows);
    transpose<Size / 2>(rows);
  } else {
    exchange_rows<2, zip_quads<0>, zip_quads<1>>(rows);
    exchange_rows<1, zip_quads<0>, zip_quads<1>>(rows);
  }
}

// Interleaves 16-bit elements: the low or high four of each eight of `a` and `b`, which is one step everywhere.
template <int High> constexpr int zip_fours(int i) { return i / 8 * 8 + High * 4 + i % 8 / 2 + i % 2 * 2 * kLanes; }
template <int High, size_t... I> HAL_INLINE Vec zip_halves(Vec a, Vec b, std::index_sequence<I...>) {
  using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
#if defined(__clang__)
  return Vec(__builtin_shufflevector(Halves(a), Halves(b), zip_fours<High>(I)...));
#else
  return Vec(__builtin_shuffle(Halves(a), Halves(b), Halves{uint16_t(zip_fours<High>(I))...}));
#endif
}
template <int High> HAL_INLINE Vec zip_halves(Vec a, Vec b) {
  return zip_halves<High>(a, b, std::make_index_sequence<2 * kLanes>{});
}

// The same for bytes: the low or high eight of each sixteen.
template <int High> constexpr int zip_eights(int i) { return i / 16 * 16 + High * 8 + i % 16 / 2 + i % 2 * 4 * kLanes; }
template <int High, size_t... I> HAL_INLINE UVec zip_bytes(UVec a, UVec b, std::index_sequence<I...>) {
  using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
#if defined(__clang__)
  return UVec(__builtin_shufflevector(Bytes(a), Bytes(b), zip_eights<High>(I)...));
#else
  return UVec(__builtin_shuffle(Bytes(a), Bytes(b), Bytes{uint8_t(zip_eights<High>(I))...}));
#endif
}
template <int High> HAL_INLINE UVec zip_bytes(UVec a, UVec b) {
  return zip_bytes<High>(a, b, std::make_index_sequence<4 * kLanes>{});
}

// For `shuffle`: two vectors' lanes from their own order to that of `zip_halves`, and back.
template <int High> constexpr int to_zipped(int i) { return i / 4 * 8 + High * 4 + i % 4; }
template <int High> constexpr int from_zipped(int i) {
  const int lane = High * kLanes + i;
  return lane / 4 % 2 * kLanes + lane / 8 * 4 + lane % 4;
}

// Lanes 2i and 2i + 1 trade places.
HAL_INLINE Vec swap_pairs(Vec x) { return swap_lanes<1>(x, std::make_index_sequence<kLanes>{}); }

}  // namespace hal

// How each kind of weight becomes an operand, in registers and exactly. A step (matmul_steps.h) asks for one form:
//
//   floats(codes, part)   one of the two vectors that hold 2 * kLanes columns
//   pairs(codes)          2 * kLanes columns as bfloat16
//   shorts(codes)         2 * kLanes columns as int16
//   bytes(codes)          4 * kLanes columns as int8
#pragma once

#include "vec_instructions.h"

namespace hal {

template <class T> struct FloatDecoder {
  using Code = T;
  static constexpr bool kEvenColumnsFirst = false;  // in `floats`

  static HAL_INLINE Vec floats(const T* codes, int part) { return load(codes + part * kLanes); }
};

// A vector of bfloat16 widens with one shift (the even columns) and one mask (the odd ones).
struct BFloat16Decoder {
  using Code = bf16;
  static constexpr bool kEvenColumnsFirst = true;

  static HAL_INLINE UVec pairs(const bf16* codes) { return read<UVec>(codes); }
  static HAL_INLINE Vec floats(const bf16* codes, int part) {
    const UVec both = pairs(codes);
#if defined(HAL_AVX2)
    static const UVec high_halves = UVec{} + 0xffff0000u;  // read from memory: no register is free
    Vec half;
    if (part == 0) asm volatile("vpslld $16, %1, %0" : "=x"(half) : "x"(both));
    else asm volatile("vpand %2, %1, %0" : "=x"(half) : "x"(both), "m"(high_halves));
    return half;
#else
    return Vec(part == 0 ? both << 16 : both & 0xffff0000u);
#endif
  }
};

struct Int8Decoder : FloatDecoder<int8_t> {
  static HAL_INLINE UVec pairs(const int8_t* codes) { return narrow_to_bf16(floats(codes, 0), floats(codes, 1)); }
  static HAL_INLINE UVec shorts(const int8_t* codes) { return load_bytes_as_shorts(codes); }
  static HAL_INLINE UVec bytes(const int8_t* codes) { return read<UVec>(codes); }
};

}  // namespace hal

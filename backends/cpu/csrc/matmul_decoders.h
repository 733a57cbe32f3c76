// How each kind of weight becomes an operand, in registers.
//
// `open` takes the chunk of a row that starts at some column, and a step (matmul_steps.h) asks for it in one form:
//
//   floats(chunk, part)   one of the kParts vectors that hold its columns as float32
//   pairs(chunk, part)    two such vectors in one, as bfloat16
//   shorts, bytes         a vector of its integers
//
// Columns may come out of order, if that is cheaper: with an interleave of n, each lane takes n adjacent columns,
// one in each part, the even ones first. Inputs are put in the same order; for pairs, by `order_pairs`.
#pragma once

#include "e4m3.h"
#include "matmul_inputs.h"
#include "vec_instructions.h"
#include "vec_lookup.h"

namespace hal {

// What a matrix's rows share: which scales go with which columns, and what four-bit codes stand for.
struct Groups {
  int64_t shift;  // from a column to its group
  IVec of_lanes;  // in a chunk of eight columns a lane, each lane's group after the chunk's first
  int8_t levels[16];
  Vec table_levels;  // what each code is multiplied as, for matmul_tables.h
};

// One weight row, from some column on. matmul_scales.h fills in the floats.
struct WeightRow {
  const char* codes;
  const float* scales;
  const float* offsets;
  const Groups& groups;
};

// For weights that need no scale inside the sum.
template <class T> struct PlainDecoder {
  static constexpr int kBits = 8 * sizeof(T), kParts = 2, kFloatInterleave = 1, kRegistersPerRow = 1;
  static constexpr bool kIsGrouped = false;

  static void order_pairs(float*, int64_t) {}
  static HAL_INLINE const T* open(const char* row, int64_t column) { return reinterpret_cast<const T*>(row) + column; }
  static HAL_INLINE Vec floats(const T* codes, int part) { return load(codes + part * kLanes); }
};

// A vector of bfloat16 widens with one shift (the even columns) and one mask (the odd ones).
struct BFloat16Decoder : PlainDecoder<bf16> {
  static constexpr int kFloatInterleave = 2;

  static HAL_INLINE UVec pairs(const bf16* codes, int) { return read<UVec>(codes); }
  static HAL_INLINE Vec floats(const bf16* codes, int part) {
#if defined(HAL_AVX2)
    // No register is free to keep the codes for the second part, or the mask.
    static const UVec high_halves = UVec{} + 0xffff0000u;
    const auto& both = *reinterpret_cast<const char(*)[sizeof(Vec)]>(codes);
    Vec half;
    if (part == 0) asm volatile("vmovdqu %1, %0\n\tvpslld $16, %0, %0" : "=x"(half) : "m"(both));
    else asm volatile("vmovdqu %1, %0\n\tvpand %2, %0, %0" : "=x"(half) : "m"(both), "m"(high_halves));
    return half;
#else
    const UVec both = read<UVec>(codes);
    return Vec(part == 0 ? both << 16 : both & 0xffff0000u);
#endif
  }
};

struct Int8Decoder : PlainDecoder<int8_t> {
  static HAL_INLINE UVec pairs(const int8_t* codes, int) { return narrow_to_bf16(floats(codes, 0), floats(codes, 1)); }
  static HAL_INLINE UVec shorts(const int8_t* codes) { return load_bytes_as_shorts(codes); }
  static HAL_INLINE UVec bytes(const int8_t* codes) { return read<UVec>(codes); }
};

// e4m3 in groups of 32 columns or more.
struct E4M3Decoder {
  static constexpr int kBits = 8, kParts = 32 / kLanes, kFloatInterleave = 1, kRegistersPerRow = 2;
  static constexpr bool kIsGrouped = true;

  struct Chunk {
    UVec halves[kParts / 2];
    Vec scale;
  };

  static void order_pairs(float*, int64_t) {}
  static HAL_INLINE Chunk open(const WeightRow& row, int64_t column) {
    Chunk chunk;
    HAL_UNROLL for (int i = 0; i < kParts / 2; i++) chunk.halves[i] = e4m3_as_f16(row.codes + column + i * 2 * kLanes);
    chunk.scale = splat(row.scales[column >> row.groups.shift]);
    return chunk;
  }
  static HAL_INLINE Vec floats(const Chunk& chunk, int part) {
    return widen_f16(chunk.halves[part / 2], part % 2) * chunk.scale;
  }
  static HAL_INLINE UVec pairs(const Chunk& chunk, int part) {
    return narrow_to_bf16(floats(chunk, 2 * part), floats(chunk, 2 * part + 1));
  }
};

// Twice an e2m1 is an integer, and this much more is a small unsigned one.
constexpr int kE2M1Zero = 12;

// Two codes in a byte, in groups of 16 columns or more. A weight is level * scale + offset, where the level of an int4
// is its code.
template <bool IsE2M1> struct NibbleDecoder {
  static constexpr int kBits = 4, kParts = 8, kFloatInterleave = 8, kRegistersPerRow = 3;
  static constexpr bool kIsGrouped = true;

  struct Chunk {
    UVec even, odd;  // the levels of a lane's columns, a byte each
    Vec scale, offset;
  };

  static void order_pairs(float* row, int64_t columns) { interleave<8>(row, columns); }
  static HAL_INLINE Chunk open(const WeightRow& row, int64_t column) {
    const UVec codes = read<UVec>(row.codes + (column >> 1));
    const int64_t group = column >> row.groups.shift;
    return {levels(codes), levels(codes >> 4), spread(row.scales + group, row.groups.of_lanes),
            spread(row.offsets + group, row.groups.of_lanes)};
  }
  static HAL_INLINE Vec floats(const Chunk& chunk, int part) {
    const IVec level = IVec(move_byte(part < 4 ? chunk.even : chunk.odd, part % 4, 0));
    return fma(__builtin_convertvector(level, Vec), chunk.scale, chunk.offset);
  }
  static HAL_INLINE UVec pairs(const Chunk& chunk, int part) {
    return narrow_to_bf16(floats(chunk, 2 * part), floats(chunk, 2 * part + 1));
  }

 private:
  static HAL_INLINE UVec levels(UVec codes) {
    static constexpr int8_t kLevels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return IsE2M1 ? look_up_bytes(kLevels, codes & 0x0f0f0f0fu) : codes & 0x0f0f0f0fu;
  }
};

// A signed byte at the top of a lane stands for its value times this.
constexpr float kTopByteFactor = 0x1p24f;

// The same codes without zero points, as signed levels. With no offset to hold, a tile has room for a fourth row.
struct SignedNibbleDecoder {
  static constexpr int kBits = 4, kParts = 8, kFloatInterleave = 8, kRegistersPerRow = 2;
  static constexpr bool kIsGrouped = true;

  struct Chunk {
    const char* codes;
    const Groups* groups;
    Vec scale;
  };

  static void order_pairs(float* row, int64_t columns) { interleave<8>(row, columns); }
  static HAL_INLINE Chunk open(const WeightRow& row, int64_t column) {
    const int64_t group = column >> row.groups.shift;
    return {row.codes + (column >> 1), &row.groups, spread(row.scales + group, row.groups.of_lanes)};
  }
  static HAL_INLINE Vec floats(const Chunk& chunk, int part) {
    const UVec levels = look_up_bytes(chunk.groups->levels, read<UVec>(chunk.codes) >> part / 4 * 4 & 0x0f0f0f0fu);
    return __builtin_convertvector(IVec(move_byte(levels, part % 4, 3)), Vec) * chunk.scale;
  }
  static HAL_INLINE UVec pairs(const Chunk& chunk, int part) {
    return narrow_to_bf16(floats(chunk, 2 * part), floats(chunk, 2 * part + 1));
  }
};

}  // namespace hal

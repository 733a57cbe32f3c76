// Decoders that look codes up in a table of their group's weights, scaled and rounded to bfloat16. That gives the
// values of the decoders in matmul_decoders.h with a third of the instructions, where a vector holds 32 entries.
#pragma once

#include "matmul_decoders.h"
#include "matmul_inputs.h"
#include "vec_reduce.h"

namespace hal {

constexpr bool kHasTables = kHasBFloat16Dot && kLanes == 16;

// Four-bit codes, 64 columns at a time, which lie in this many groups.
template <int Count, bool HasOffsets> struct NibbleTableDecoder {
  static constexpr int kBits = 4, kParts = 4, kRegistersPerRow = 2;
  static constexpr bool kIsGrouped = true;

  struct Chunk {
    UVec parts[2];
  };

  static void order_pairs(float* row, int64_t columns) { interleave<4>(row, columns); }

  static HAL_INLINE Chunk open(const WeightRow& row, int64_t column) {
    const int64_t first = Count == 1 ? column >> row.groups.shift : column >> (Count == 2 ? 5 : 4);
    auto weights = [&](int group) __attribute__((always_inline)) {
      const Vec scale = splat(row.scales[first + group]), levels = row.groups.table_levels;
      return HasOffsets ? fma(levels, scale, splat(row.offsets[first + group])) : levels * scale;
    };
    const UVec low = narrow_to_bf16(weights(0), weights(Count > 1));
    const UVec high = Count == 4 ? narrow_to_bf16(weights(2), weights(3)) : low;

    // Each half of the vector has all the codes, four in 16 bits, and takes two of those four.
    const UVec codes = read_twice(row.codes + (column >> 1)), halves = UVec(iota() / (kLanes / 2) * 8);
    const UVec groups = UVec(iota() % (kLanes / 2) * Count / (kLanes / 2)) * 0x00100010u;
    auto look_up = [&](UVec nibbles) __attribute__((always_inline)) {
      if constexpr (Count == 1) return look_up_halves(low, nibbles);  // it holds the table twice
      else if constexpr (Count == 2) return look_up_halves(low, (nibbles & 0x000f000fu) | groups);
      else return look_up_halves(low, high, (nibbles & 0x000f000fu) | groups);
    };
    return {{look_up(codes >> halves), look_up(codes >> (halves + 4))}};
  }
  static HAL_INLINE UVec pairs(const Chunk& chunk, int part) { return chunk.parts[part]; }
};

// The low and the high bytes of the weight that each of e4m3's 128 magnitudes stands for.
struct E4M3Table {
  UVec low[2], high[2];
};

// e4m3 whose scale is shared by enough rows to repay a table in memory, which matmul_scales.h makes.
struct E4M3TableDecoder {
  static constexpr int kBits = 8, kParts = 8, kRegistersPerRow = 2;
  static constexpr bool kIsGrouped = true;

  struct Chunk {
    UVec parts[4];
  };

  // Zipping bytes puts the first eight of each sixteen columns in one part, and the rest in the next.
  static void order_pairs(float* row, int64_t columns) {
    for (float* at = row; at < row + columns; at += 4 * kLanes) {
      UVec vectors[4];
      std::memcpy(vectors, at, sizeof vectors);
      HAL_UNROLL for (int i = 0; i < 4; i++)
        write(at + i * kLanes, join_halves(vectors[i % 2 * 2], vectors[i % 2 * 2 + 1], i / 2));
    }
  }

  static HAL_INLINE Chunk open(const WeightRow& row, int64_t column) {
    const auto table = read<E4M3Table>(row.scales + (column >> row.groups.shift));
    Chunk chunk;
    HAL_UNROLL for (int i = 0; i < 2; i++) {
      const UVec codes = read<UVec>(row.codes + column + i * sizeof(UVec));
      const UVec low = look_up_bytes(table.low, codes), high = look_up_bytes(table.high, codes) ^ (codes & 0x80808080u);
      chunk.parts[2 * i] = zip_bytes<0>(low, high);
      chunk.parts[2 * i + 1] = zip_bytes<1>(low, high);
    }
    return chunk;
  }
  static HAL_INLINE UVec pairs(const Chunk& chunk, int part) { return chunk.parts[part]; }
};

}  // namespace hal

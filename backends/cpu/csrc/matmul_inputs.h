// The forms that a row of float32 inputs takes, in place, before it meets the weights.
#pragma once

#include "vec_math.h"

namespace hal {

// Afterwards lane i of vector n holds what was element Count * i + n.
template <int Count> HAL_INLINE void interleave(Vec (&vectors)[Count]) {
  HAL_UNROLL for (int done = 1; done < Count; done *= 2) {
    Vec split[Count];
    HAL_UNROLL for (int i = 0; i < Count / 2; i++) {
      split[i] = every_other<0>(vectors[2 * i], vectors[2 * i + 1]);
      split[Count / 2 + i] = every_other<1>(vectors[2 * i], vectors[2 * i + 1]);
    }
    HAL_UNROLL for (int i = 0; i < Count; i++) vectors[i] = split[i];
  }
}

// The same along a row, with the even vectors of each Count first.
template <int Count> void interleave(float* row, int64_t columns) {
  for (int64_t i = 0; Count > 1 && i < columns; i += Count * kLanes) {
    Vec vectors[Count];
    HAL_UNROLL for (int n = 0; n < Count; n++) vectors[n] = load(row + i + n * kLanes);
    interleave(vectors);
    HAL_UNROLL for (int n = 0; n < Count; n++) store(row + i + (n % 2 * Count / 2 + n / 2) * kLanes, vectors[n]);
  }
}

// The nearest integers in [-127, 127], in the low bits. A scale of 0 or NaN gives zeros.
HAL_INLINE UVec to_levels(Vec x, Vec scale) {
  const Vec level = scale > 0 ? min(max(x / scale, splat(-127)), splat(127)) : Vec{};
  return UVec(level + kRoundingShift);
}

// Rewrites the row as integers, and returns their scale: NaN if the row is not finite.
template <class Integer> float quantize_row(float* row, int64_t columns) {
  Vec largest{}, poison{};
  for (int64_t i = 0; i < columns; i += kLanes) {
    largest = max(abs(load(row + i)), largest);
    poison += load(row + i) * 0.0f;
  }
  const float scale = reduce_max(largest) / 127 + reduce_sum(poison);
  for (int64_t i = 0; i < columns; i += kLanes) {
    const UVec levels = to_levels(load(row + i), splat(scale));
    char* const to = reinterpret_cast<char*>(row) + i * sizeof(Integer);
    if constexpr (sizeof(Integer) == 2) store_halves(to, levels & 0xffff);
    else store_bytes(to, levels);
  }
  return scale;
}

// Eight adjacent inputs in each lane, as int8, with their sum and the scale of their run of 32.
struct __attribute__((may_alias)) QuantizedChunk {
  UVec even, odd;
  Vec total, scale;
};

// Rewrites the row as QuantizedChunks. A run that is not finite gets a scale of NaN.
inline void quantize_runs(float* row, int64_t columns) {
  constexpr auto lanes = std::make_index_sequence<kLanes>{};
  for (int64_t i = 0; i < columns; i += 8 * kLanes) {
    Vec x[8], largest{}, poison{};
    HAL_UNROLL for (int n = 0; n < 8; n++) x[n] = load(row + i + n * kLanes);
    interleave(x);
    HAL_UNROLL for (int n = 0; n < 8; n++) {
      largest = max(abs(x[n]), largest);
      poison += x[n] * 0.0f;
    }
    largest = max(swap_lanes<1>(largest, lanes), largest);
    largest = max(swap_lanes<2>(largest, lanes), largest);

    QuantizedChunk chunk{{}, {}, {}, largest / 127 + poison};
    HAL_UNROLL for (int n = 0; n < 8; n++) {
      const UVec levels = to_levels(x[n], chunk.scale);
      (n % 2 ? chunk.odd : chunk.even) |= (levels & 0xff) << n / 2 * 8;
      chunk.total += Vec(levels) - kRoundingShift;
    }
    write(row + i / 2, chunk);
  }
}

}  // namespace hal

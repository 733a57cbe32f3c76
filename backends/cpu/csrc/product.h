// The small matrix product under attention and the delta net: c = keep * c + a @ b.
//
// Each element of c is one chain of steps in the order of `depth`, whatever tile it falls in. So its bits do not depend
// on the other rows or columns, and a product may be cut along any axis without changing them.
#pragma once

#include <type_traits>

#include "product_ahead.h"
#include "vec_instructions.h"

namespace hal {

// Two bfloat16 that follow each other along the depth, the first in the low half. One step multiplies both.
struct Pair {
  uint32_t bits;
};

// What one step takes from an operand whose elements are T, and how many elements that is.
template <class T> using WordOf = std::conditional_t<kHasBFloat16Dot && std::is_same_v<T, bf16>, Pair, float>;
template <class T> constexpr int kStepDepth = std::is_same_v<WordOf<T>, Pair> ? 2 : 1;

// The register tile: its rows, and its columns, which are also the width of a strip.
constexpr int kTileRows = 6;
constexpr int kStrip = (kRegisters == 32 ? 4 : 2) * kLanes;

// A matrix cut into strips of kStrip columns. By default they lie side by side, which is plain row-major.
template <class T> struct Strips {
  T* data;
  int64_t row_stride, strip_stride = kStrip;

  // Each strip contiguous, so that a tile reads it as one stream.
  static Strips packed(T* data, int64_t rows) { return {data, kStrip, rows * kStrip}; }
  T* at(int64_t row, uint64_t column) const {
    return data + row * row_stride + column / kStrip * strip_stride + column % kStrip;
  }
  // `column` is a multiple of kStrip.
  Strips<const T> from(int64_t row, int64_t column = 0) const { return {at(row, column), row_stride, strip_stride}; }
};

// A matrix whose rows lie anywhere, as in a paged cache. A step takes kStepDepth<T> of them, and the product's
// columns come in as many vectors at a time.
template <class T> struct ScatteredRows {
  const T* data;
  const int64_t* offsets;
};

struct Shape {
  int64_t rows, columns, depth;  // columns fills whole vectors; depth counts steps; none is 0
};

// `b` is Strips<const Word>, or ScatteredRows whose steps are words. With `keep` 0, c is not read.
template <class Word, class B>
void multiply(const Shape& shape, const Word* a, int64_t a_stride, const B& b, const Strips<float>& c, float keep,
              Ahead ahead = {});

}  // namespace hal

#include "product.h"

#include "e4m3.h"
#include "vec_shuffle.h"

namespace hal {
namespace {

constexpr int kStripVectors = kStrip / kLanes;
// With 32 registers, a tile of half a strip can be this tall.
constexpr int kNarrowTileRows = kRegisters == 32 ? 8 : kTileRows;
// Few rows need more columns to keep enough sums in flight.
constexpr int tile_vectors(int rows) { return rows <= 2 ? 4 : rows <= kTileRows ? kStripVectors : kStripVectors / 2; }

constexpr int64_t vector_offset(int v, int64_t strip_stride) {
  return v / kStripVectors * strip_stride + v % kStripVectors * kLanes;
}

// One step of a row. A vector of b holds floats or the bits of pairs, as `a` does.
HAL_INLINE Vec step(Vec sum, const float* a, Vec b) { return broadcast_fma(sum, *a, b); }
HAL_INLINE Vec step(Vec sum, const Pair* a, Vec b) { return dot_bf16(sum, UVec{} + read<uint32_t>(a), UVec(b)); }

// Hides where a pointer came from. Otherwise GCC keeps each address derived from it in a register or on the stack.
template <class T> HAL_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// How a tile reads b, a step at a time. `fetch_bytes` is how much of an Ahead a step may fetch: as much as it uses up.
template <class B> struct Reader;

template <class W> struct Reader<Strips<const W>> {
  using Word = W;
  static constexpr int kFewestVectors = 1;
  static constexpr bool zips(int) { return false; }
  // Tall or wide tiles belong to large products, which use their operands many times over.
  static constexpr int fetch_bytes(int rows, int vectors) {
    return rows == kTileRows || (rows > 2 && vectors * kLanes > 32) ? 32 : vectors * kLanes * 4;
  }

  Strips<const W> b;

  Reader(const Strips<const W>& whole, int64_t column) : b(whole.from(0, column)) {}
  template <int Rows, int Vectors> HAL_INLINE void next(Vec (&right)[Vectors]) {
    HAL_UNROLL for (int v = 0; v < Vectors; v++) right[v] = read<Vec>(b.data + vector_offset(v, b.strip_stride));
    b.data = opaque(b.data + b.row_stride);
  }
};

template <class T> struct Reader<ScatteredRows<T>> {
  using Word = WordOf<T>;
  static constexpr int kFewestVectors = kStepDepth<T>;
  // Zipping bfloat16 with the next row makes pairs, and with zeros floats. It leaves the columns in its own order.
  static constexpr bool zips(int vectors) { return std::is_same_v<T, bf16> && vectors > 1; }
  static constexpr int fetch_bytes(int, int vectors) { return vectors * kLanes * kStepDepth<T> * sizeof(T); }

  ScatteredRows<T> b;

  Reader(const ScatteredRows<T>& whole, int64_t column) : b{opaque(whole.data + column), whole.offsets} {}
  template <int Rows, int Vectors> HAL_INLINE void next(Vec (&right)[Vectors]) {
    const T* const row = b.data + b.offsets[0];
    if constexpr (std::is_same_v<T, e4m3> && Vectors > 1) {
      HAL_UNROLL for (int v = 0; v < Vectors; v += 2) {
        const UVec halves = e4m3_as_f16(row + v * kLanes);
        right[v] = widen_f16(halves, 0);
        right[v + 1] = widen_f16(halves, 1);
      }
    } else if constexpr (!zips(Vectors)) {
      HAL_UNROLL for (int v = 0; v < Vectors; v++) right[v] = widen(row + v * kLanes);
    } else {
      const T* const last = b.data + b.offsets[kStepDepth<T> - 1];
      HAL_UNROLL for (int v = 0; v < Vectors; v += 2) {
        const Vec high = read<Vec>(last + v * kLanes);
        const Vec low = kStepDepth<T> == 2 ? read<Vec>(row + v * kLanes) : Rows == kTileRows ? fresh_zeros() : Vec{};
        right[v] = zip_halves<0>(low, high);
        right[v + 1] = zip_halves<1>(low, high);
      }
    }
    b.offsets += kStepDepth<T>;
  }
};

template <class B> struct Operands {
  const typename Reader<B>::Word* a;
  int64_t a_stride, depth;
  B b;
  Strips<float> c;
  float keep;
  const uintptr_t* chunks;
  uint64_t fetched, pace;  // in 2^-32 of a chunk; the pace is for each step of each sum
};

// Calls `body(sum, its place in c)` for each of a tile's sums.
template <int Rows, int Vectors, class Body>
HAL_INLINE void for_each_sum(Vec (&sum)[Rows * Vectors], float* c, const Strips<float> strides, Body body) {
  HAL_UNROLL for (int r = 0; r < Rows; r++, c += strides.row_stride) {
    c = opaque(c);
    HAL_UNROLL for (int v = 0; v < Vectors; v++) body(sum[r * Vectors + v], c + vector_offset(v, strides.strip_stride));
  }
}

template <int (*Low)(int), int (*High)(int), int Count> HAL_INLINE void reorder_columns(Vec (&sum)[Count]) {
  HAL_UNROLL for (int i = 0; i < Count; i += 2) {
    const Vec first = sum[i], second = sum[i + 1];
    sum[i] = shuffle<Low>(first, second);
    sum[i + 1] = shuffle<High>(first, second);
  }
}

template <class B, int Rows, int Vectors> HAL_INLINE void run_tile(Operands<B>& op, int64_t row, int64_t column) {
  float* const c = op.c.at(row, column);
  Vec sum[Rows * Vectors];
  if (op.keep == 0) {
    HAL_UNROLL for (int i = 0; i < Rows * Vectors; i++) sum[i] = Vec{};
  } else {
    for_each_sum<Rows, Vectors>(sum, c, op.c, [](Vec& x, const float* from) { x = load(from); });
    if constexpr (Reader<B>::zips(Vectors)) reorder_columns<to_zipped<0>, to_zipped<1>>(sum);
    if (op.keep != 1) {
      HAL_UNROLL for (int i = 0; i < Rows * Vectors; i++) sum[i] *= op.keep;
    }
  }

  const int64_t a_stride = op.a_stride;
  const auto* a = op.a + row * a_stride;
  Reader<B> b(op.b, column);
  auto take_step = [&]() __attribute__((always_inline)) {
    Vec right[Vectors];
    b.template next<Rows>(right);
    HAL_UNROLL for (int i = 0; i < Rows * Vectors; i++)
      sum[i] = step(sum[i], a + i / Vectors * a_stride, right[i % Vectors]);
    a++;
  };
  // A small tile takes several steps a turn, or the loop's own instructions would hold it up.
  constexpr int kSteps = Vectors > 1 && Rows * Vectors <= 12 ? 4 : 1;
  constexpr int kChunks = ceil_div(kSteps * Reader<B>::fetch_bytes(Rows, Vectors), Ahead::kChunkBytes);
  static_assert(kChunks <= Ahead::kSlack);
  const uintptr_t* const chunks = op.chunks;
  const uint64_t pace = op.pace * (kSteps * Rows * Vectors);
  uint64_t fetched = op.fetched;
  for (const auto* const end = a + (op.depth & -kSteps); a != end; fetched += pace) {
    HAL_UNROLL for (int i = 0; i < kChunks; i++) Ahead::fetch(chunks[(fetched >> 32) + i]);
    HAL_UNROLL for (int i = 0; i < kSteps; i++) take_step();
  }
  op.fetched = fetched;
  for (int64_t left = op.depth & (kSteps - 1); left; left--) take_step();

  if constexpr (Reader<B>::zips(Vectors)) reorder_columns<from_zipped<0>, from_zipped<1>>(sum);
  for_each_sum<Rows, Vectors>(sum, c, op.c, [](Vec x, float* to) { store(to, x); });
}

// Tiles of Rows rows over rows [first, last): the widest that fit, then narrower ones.
template <class B, int Rows, int Vectors = tile_vectors(Rows)>
__attribute__((noinline)) void run_columns(Operands<B>& op, int64_t first, int64_t last, int64_t columns,
                                           int64_t column = 0) {
  for (; column + Vectors * kLanes <= columns; column += Vectors * kLanes)
    for (int64_t row = first; row < last; row += Rows) run_tile<B, Rows, Vectors>(op, row, column);
  if constexpr (Vectors > Reader<B>::kFewestVectors)
    if (column < columns) run_columns<B, Rows, Vectors / 2>(op, first, last, columns, column);
}

template <class B, int Rows = kNarrowTileRows>
HAL_INLINE void run_rows(int64_t height, Operands<B>& op, int64_t first, int64_t last, int64_t columns) {
  if (height == Rows) run_columns<B, Rows>(op, first, last, columns);
  else if constexpr (Rows > 1) run_rows<B, Rows - 1>(height, op, first, last, columns);
}

}  // namespace

template <class Word, class B>
void multiply(const Shape& shape, const Word* a, int64_t a_stride, const B& b, const Strips<float>& c, float keep,
              Ahead ahead) {
  // Tiles of nearly equal height: on AVX2, 8 rows run as 4 + 4, which is faster than 6 + 2.
  const bool is_narrow = shape.rows <= kNarrowTileRows || shape.columns < kStrip;
  const int64_t tiles = is_narrow ? ceil_div(shape.rows, kNarrowTileRows) : ceil_div(shape.rows, kTileRows);
  const int64_t height = tiles == 1 ? shape.rows : uint32_t(shape.rows) / uint32_t(tiles);
  const int64_t tall_rows = (shape.rows - tiles * height) * (height + 1);

  uintptr_t idle[Ahead::kSlack];  // with nothing to fetch, tiles ask for what is in the cache already
  Operands<B> op{a, a_stride, shape.depth, b, c, keep, ahead.count ? ahead.chunks : idle, 0, 0};
  if (ahead.count) op.pace = uint64_t(ahead.count << 32) / (shape.rows * shape.depth * (shape.columns / kLanes));
  else std::fill_n(idle, Ahead::kSlack, uintptr_t(idle));
  for (int64_t first = 0, last; first < shape.rows; first = last) {
    last = first < tall_rows ? tall_rows : shape.rows;
    run_rows(height + (first < tall_rows), op, first, last, shape.columns);
  }
}

#define HAL_INSTANTIATE(Word, B) \
  template void multiply(const Shape&, const Word*, int64_t, const B&, const Strips<float>&, float, Ahead)
HAL_INSTANTIATE(float, Strips<const float>);
HAL_INSTANTIATE(float, ScatteredRows<float>);
HAL_INSTANTIATE(float, ScatteredRows<f16>);
HAL_INSTANTIATE(float, ScatteredRows<e4m3>);
HAL_INSTANTIATE(float, ScatteredRows<int8_t>);
HAL_INSTANTIATE(WordOf<bf16>, ScatteredRows<bf16>);
#if defined(HAL_AVX512_DOTS) || defined(HAL_NEON_MATRIX) || defined(HAL_MODEL_DOTS)
HAL_INSTANTIATE(Pair, Strips<const Pair>);
#endif

}  // namespace hal

// Chooses the step for a matrix, and takes its tiles over the weights in an order that suits the caches.
#include "matmul.h"

#include "matmul_tile.h"

namespace hal {

// A step, with its tile for each number of tokens.
struct Method {
  struct Shape {
    void (*run)(const Tiles&, Prefetcher&);
    void (*scatter)(const Quad* totals, int64_t tiles, const int64_t* starts, Products out);
    int64_t rows, quads;
  };

  float (*prepare)(float* row, int64_t columns);
  int64_t round_columns, value_bytes, best_tokens;
  Shape shapes[kMostTileTokens];  // from 1 token on
};

namespace {

// A token's inputs that are summed in registers at a time: a tile's then stay in L1, and int32 cannot overflow.
constexpr int64_t kDepthBytes = kRegisters == 32 ? 4096 : 8192;
// Weights that every token visits before the next ones are touched; two such blocks fit in L2. Each block reads all the
// inputs again, so it grows as they stop fitting there.
constexpr int64_t block_bytes(int64_t tokens) { return std::clamp<int64_t>(tokens, 16, 48) * 4608; }
// How far a single pass prefetches ahead of itself.
constexpr int64_t kLookahead = kLanes == 16 ? 640 : 384;

constexpr int64_t kMostTotals = (kMaxRows + kMostTileRows) * kMostTileTokens / 4;

template <class T> constexpr Method::Shape shape_of() {
  static_assert(ceil_div(kMaxRows, T::kRows) * T::kQuads <= kMostTotals);
  return {T::run, T::scatter, T::kRows, T::kQuads};
}
template <class Step, size_t... I> constexpr Method make_method(std::index_sequence<I...>) {
  return {Step::prepare, kRoundColumns<Step>, sizeof(typename Step::Value), kBestTileTokens<Step>,
          {shape_of<Tile<Step, I + 1>>()...}};
}
template <class Step> constexpr Method kMethod = make_method<Step>(std::make_index_sequence<kTallestTileTokens>{});

// For weights that bfloat16 holds exactly.
template <class Decoder> const Method& narrow_method(int64_t input_dtype) {
  if constexpr (kHasBFloat16Dot)
    if (input_dtype == kBFloat16) return kMethod<Widest<BFloat16Step<Decoder>>>;
  return kMethod<FloatStep<Decoder>>;
}

const Method& choose_method(const Matrix& weights, int64_t input_dtype) {
  if (weights.quantize_input)
    return kMethod<std::conditional_t<kHasInt8Dot, Widest<Int8Step<Int8Decoder>>, Int16Step<Int8Decoder>>>;
  switch (weights.dtype) {
    case kInt8: return narrow_method<Int8Decoder>(input_dtype);
    case kBFloat16: return narrow_method<BFloat16Decoder>(input_dtype);
    case kFloat16: return kMethod<FloatStep<FloatDecoder<f16>>>;
    default: return kMethod<FloatStep<FloatDecoder<float>>>;
  }
}

// Consecutive weight rows.
struct Block {
  const char* first;
  int64_t rows, columns, code_bytes, stride;  // the stride is in bytes
};

// Takes a few tokens over a block. The block is cut into one stream of rows for each row of the tile, and tile i takes
// row i of each: far-apart sequential streams are what memory serves fastest. If the rows do not divide evenly, the
// last streams overlap the others.
void run_pass(const Method& method, const Block& block, const Input* inputs, int64_t tokens, Products out,
              Prefetcher& prefetcher) {
  const Method::Shape& shape = method.shapes[tokens - 1];
  const int64_t tiles = ceil_div(block.rows, shape.rows);
  const int64_t depth = kDepthBytes / method.value_bytes, whole = block.columns & -method.round_columns;
  int64_t starts[kMostTileRows];
  for (int64_t r = 0; r < shape.rows; r++) starts[r] = std::min(r * tiles, block.rows - tiles);
  auto address = [&](int64_t tile, int64_t r, int64_t column) {
    return block.first + (starts[r] + tile) * block.stride + column * block.code_bytes;
  };
  Quad totals[kMostTotals];
  std::fill_n(totals, tiles * shape.quads, Quad{});

  // Weights that come from memory finish each row before the next, to keep the streams sequential.
  const int64_t at_once = prefetcher.lookahead && whole > depth ? 1 : tiles;
  for (int64_t tile = 0; tile < tiles; tile += at_once)
    for (int64_t column = 0; column < whole; column += depth) {
      const int64_t columns = std::min(depth, whole - column);
      Tiles run{{}, block.stride, at_once, inputs, column, columns, totals + tile * shape.quads};
      for (int64_t r = 0; r < shape.rows; r++) run.rows[r] = address(tile, r, column);
      shape.run(run, prefetcher);
    }

  for (int64_t tile = 0; whole < block.columns && tile < tiles; tile++) {
    alignas(kLine) char padded[kMostTileRows][2 * kLine] = {};
    Tiles tail{{}, 0, 1, inputs, whole, method.round_columns, totals + tile * shape.quads};
    for (int64_t r = 0; r < shape.rows; r++) {
      std::memcpy(padded[r], address(tile, r, whole), (block.columns - whole) * block.code_bytes);
      tail.rows[r] = padded[r];
    }
    shape.run(tail, prefetcher);
  }
  shape.scatter(totals, tiles, starts, out);
}

// With few tokens, each weight is read once, and fetched just before.
void stream_rows(const Method& method, const Block& all, const Input* inputs, int64_t count, Products out) {
  const int64_t gap = ceil_div(all.rows, method.shapes[count - 1].rows) * all.stride;
  Prefetcher prefetcher{0, method.round_columns * all.code_bytes, gap, kLookahead};
  run_pass(method, all, inputs, count, out, prefetcher);
}

// With more, every token visits a block in L2 while the next block is fetched, at an even pace.
void revisit_rows(const Method& method, const Block& all, const Input* inputs, int64_t count, Products out,
                  const char* upcoming) {
  const int64_t passes = ceil_div(count, method.best_tokens), row_bytes = all.columns * all.code_bytes;
  const int64_t tile_rows = method.shapes[ceil_div(count, passes) - 1].rows;
  const int64_t blocks = ceil_div(all.rows * row_bytes, block_bytes(count));
  const int64_t block_rows = round_up(ceil_div(all.rows, blocks), 4 * tile_rows);  // `scatter` takes tiles in fours
  const int64_t round_bytes = method.round_columns * all.code_bytes;

  for (int64_t row = 0; row < all.rows; row += block_rows) {
    Block block = all;
    block.first += row * all.stride;
    block.rows = std::min(block_rows, all.rows - row);
    const char* const next = row + block.rows < all.rows ? block.first + block.rows * all.stride : upcoming;

    Prefetcher prefetcher{uintptr_t(inputs), 0};  // idles on a line that is in cache
    if (next && all.stride == row_bytes) {
      // Each prefetch costs the loop time, so one stream does the work if it can keep up.
      if (passes >= tile_rows) prefetcher = {uintptr_t(next), ceil_div(tile_rows * round_bytes, passes)};
      else prefetcher = {uintptr_t(next), ceil_div(round_bytes, passes), ceil_div(block.rows, tile_rows) * row_bytes};
    }
    for (int64_t pass = 0, done = 0; pass < passes; pass++) {
      const int64_t tokens = ceil_div(count - done, passes - pass);
      run_pass(method, block, inputs + done, tokens, {out[done] + row, out.stride}, prefetcher);
      done += tokens;
    }
  }
}

}  // namespace

Multiplier::Multiplier(const Matrix& weights, int64_t input_dtype)
    : weights_(weights), method_(choose_method(weights, input_dtype)) {}

Input Multiplier::prepare(int64_t matrix, float* row) const {
  const int64_t columns = weights_.columns;
  std::fill(row + columns, row + weights_.padded_columns(), 0.0f);
  if (weights_.smooth)
    for (int64_t i = 0; i < columns; i += kLanes)
      store(row + i, load(row + i) * load(weights_.smooth + matrix * columns + i, columns - i));
  return {row, method_.prepare(row, weights_.padded_columns())};
}

void Multiplier::multiply(Rows rows, const Input* inputs, int64_t count, Products out, const char* upcoming) const {
  const float *const scale = weights_.scale, *const bias = weights_.bias;
  const int64_t offset = rows.matrix * weights_.rows + rows.first;
  count_work(rows.count * weights_.columns * count);
  for (int64_t r = 0; scale && r < rows.count; r += 16) __builtin_prefetch(scale + offset + r, 0, 2);
  const int64_t code_bytes = element_size(weights_.dtype);
  const Block all{weights_.row(rows.matrix, rows.first), rows.count, weights_.columns, code_bytes,
                  weights_.row_stride * code_bytes};
  if (count <= kTallestTileTokens) stream_rows(method_, all, inputs, count, out);
  else revisit_rows(method_, all, inputs, count, out, upcoming);

  for (int64_t t = 0; t < count; t++) {
    std::fill(out[t] + rows.count, out[t] + round_up(rows.count, kLanes), 0.0f);
    if (!scale && !bias && inputs[t].scale == 1) continue;
    for (int64_t r = 0; r < rows.count; r += kLanes) {
      Vec y = load(out[t] + r) * inputs[t].scale;
      if (scale) y *= load(scale + offset + r, rows.count - r);
      if (bias) y += load(bias + offset + r, rows.count - r);
      store(out[t] + r, y);
    }
  }
}

}  // namespace hal

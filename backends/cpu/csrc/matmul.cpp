// Takes a method's tiles over the weights in an order that suits the caches.
#include "matmul.h"

#include "matmul_methods.h"
#include "matmul_scales.h"

namespace hal {
namespace {

// Weights that every token visits before the next ones are touched; two such blocks fit in L2. Each block reads all the
// inputs again, so it grows as they stop fitting there.
constexpr int64_t block_bytes(int64_t tokens) { return std::clamp<int64_t>(tokens, 16, 48) * 4608; }
// How far a single pass prefetches ahead of itself.
constexpr int64_t kLookahead = kLanes == 16 ? 2048 : 384;

// A row that ends within a round of the inner loop, copied and padded with zeros.
struct alignas(kLine) Tail {
  char bytes[2 * kLine] = {};
};

// Takes a few tokens over some rows. These are cut into one stream for each row of the tile, and tile i takes row i of
// each: far-apart sequential streams are what memory serves fastest. If the rows do not divide evenly, the last
// streams overlap the others.
class Pass {
 public:
  // Columns from `seam` on are summed apart, as those of a short last round always are.
  Pass(const Matrix& weights, const Method& method, Rows rows, const Input* inputs, int64_t tokens, int64_t seam)
      : weights_(weights), method_(method), shape_(method.shapes[tokens - 1]), rows_(rows), inputs_(inputs),
        tiles_(ceil_div(rows.count, shape_.rows)), whole_(weights.columns & -method.round_columns), seam_(seam) {
    for (int64_t r = 0; r < shape_.rows; r++) starts_[r] = std::min(r * tiles_, rows.count - tiles_);
    std::fill_n(totals_, tiles_ * shape_.quads, Quad{});
  }

  void run(Products out, Prefetcher& prefetcher, float* scratch) {
    // Weights that come from memory finish each row before the next, to keep the streams sequential.
    const int64_t at_once = prefetcher.lookahead && whole_ > method_.depth ? 1 : tiles_;
    if (weights_.is_grouped()) run_grouped(at_once, prefetcher, scratch);
    else
      for (int64_t tile = 0; tile < tiles_; tile += at_once) run_tiles(tile, at_once, nullptr, prefetcher);
    shape_.scatter(totals_, tiles_, starts_, out);
  }

 private:
  void run_grouped(int64_t at_once, Prefetcher& prefetcher, float* scratch) {
    const Scales scales(weights_, method_);
    TileScales converted{scales.groups(), nullptr, scales.floats(), scales.stream_floats(), scales.row_floats()};
    for (int64_t first = 0, count; first < tiles_; first += count) {
      count = tiles_ - first;
      for (int64_t r = 0; r < shape_.rows; r++)
        count = std::min(count, scales.rows_at_once(rows_.first + starts_[r] + first));
      const int64_t step = std::min(at_once, count);
      for (int64_t r = 0; r < shape_.rows; r++) {
        const int64_t row = rows_.first + starts_[r] + first;
        scales.convert({rows_.matrix, row, count}, scratch + r * converted.to_next_row);
        scales.prefetch({rows_.matrix, row + count, count});
      }
      for (int64_t tile = 0; tile < count; tile += step) {
        converted.first = scratch + tile * converted.to_next_tile;
        run_tiles(first + tile, step, &converted, prefetcher);
      }
    }
  }

  // Over all columns.
  void run_tiles(int64_t first, int64_t count, const TileScales* scales, Prefetcher& prefetcher) {
    auto address = [&](int64_t tile, int64_t r, int64_t column) {
      return weights_.codes.row(rows_.matrix, rows_.first + starts_[r] + tile) + weights_.bytes(column);
    };
    for (int64_t column = 0, depth; column < whole_; column += depth) {
      depth = std::min(method_.depth, (column < seam_ ? seam_ : whole_) - column);
      Quad* const totals = totals_ + first * shape_.quads;
      Tiles tiles{{}, weights_.codes.row_bytes(), count, inputs_, column, depth, totals, scales};
      for (int64_t r = 0; r < shape_.rows; r++) tiles.rows[r] = address(first, r, column);
      shape_.run(tiles, prefetcher);
    }
    if (whole_ == weights_.columns) return;

    Tail tails[kMostTileRows];
    TileScales own = scales ? *scales : TileScales{};
    Prefetcher idle{uintptr_t(tails), 0};
    for (int64_t tile = first; tile < first + count; tile++, own.first += own.to_next_tile) {
      Tiles last{{}, 0, 1, inputs_, whole_, method_.round_columns, totals_ + tile * shape_.quads, &own};
      for (int64_t r = 0; r < shape_.rows; r++) {
        std::memcpy(tails[r].bytes, address(tile, r, whole_), weights_.bytes(weights_.columns - whole_));
        last.rows[r] = tails[r].bytes;
      }
      shape_.run(last, idle);
    }
  }

  const Matrix& weights_;
  const Method& method_;
  const Method::Shape shape_;
  const Rows rows_;
  const Input* const inputs_;
  const int64_t tiles_, whole_, seam_;
  int64_t starts_[kMostTileRows];
  Quad totals_[kMostTotals];
};

// Floats of scratch for the scales of one tile's streams. Decoded rows come after them.
int64_t scale_floats(const Matrix& weights, const Method& method) {
  return kMostTileRows * Scales(weights, method).stream_floats();
}

// The form of decoded rows, which have a spare cache line so that they use different sets.
Matrix decoded_form(const Matrix& weights, const Method& method, const float* scratch) {
  Matrix form{};
  form.columns = round_up(weights.columns, method.round_columns);
  form.codes = {reinterpret_cast<const char*>(scratch + scale_floats(weights, method)),
                method.value_bytes == 4 ? kFloat32 : kBFloat16, form.columns + kLine / method.value_bytes, 0};
  return form;
}

void decode_rows(const Matrix& weights, const Method& method, Rows rows, const Matrix& form, float* scratch) {
  const Scales scales(weights, method);
  const Groups groups = scales.groups();
  const int64_t whole = weights.columns & -method.round_columns;
  const int64_t width = scales.row_floats(), to_offsets = scales.floats();
  Tail tail;
  for (int64_t first = 0, count; first < rows.count; first += count) {
    count = std::min(scales.rows_at_once(rows.first + first), rows.count - first);
    scales.convert({rows.matrix, rows.first + first, count}, scratch);
    scales.prefetch({rows.matrix, rows.first + first + count, count});
    for (int64_t i = 0; i < count; i++) {
      const char* const codes = weights.codes.row(rows.matrix, rows.first + first + i);
      const float *const own = scratch + i * width, *const last = own + (whole >> groups.shift);
      char* const out = const_cast<char*>(form.codes.row(0, first + i));
      method.decode({codes, own, own + to_offsets, groups}, whole, out);
      if (whole == weights.columns) continue;
      std::memcpy(tail.bytes, codes + weights.bytes(whole), weights.bytes(weights.columns - whole));
      method.decode({tail.bytes, last, last + to_offsets, groups}, method.round_columns, out + form.bytes(whole));
    }
  }
}

// The most rows in a block: whole tiles, and if rows are short, in the fours that `scatter` likes.
int64_t most_block_rows(int64_t row_bytes, int64_t tokens, int64_t tile_rows) {
  const int64_t rows = ceil_div(block_bytes(tokens), row_bytes);
  return round_up(rows, rows > 2 * tile_rows ? 4 * tile_rows : tile_rows);
}

}  // namespace

Multiplier::Multiplier(const Matrix& weights, int64_t input_dtype)
    : weights_(weights), method_(choose_method(weights, input_dtype)) {}

int64_t Multiplier::scratch_floats(int64_t tokens) const {
  if (!weights_.is_grouped()) return 0;
  if (!method_.decode || tokens <= method_.most_tokens) return scale_floats(weights_, method_);
  const int64_t row_bytes = round_up(weights_.columns, method_.round_columns) * method_.value_bytes + kLine;
  const int64_t rows = ceil_div(block_bytes(tokens), row_bytes - kLine) + 4 * kMostTileRows;
  return scale_floats(weights_, method_) + std::min({rows, kMaxRows, weights_.rows}) * row_bytes / sizeof(float);
}

Input Multiplier::prepare(int64_t matrix, float* row) const {
  const int64_t columns = weights_.columns;
  std::fill(row + columns, row + weights_.padded_columns(), 0.0f);
  if (weights_.smooth)
    for (int64_t i = 0; i < columns; i += kLanes)
      store(row + i, load(row + i) * load(weights_.smooth + matrix * columns + i, columns - i));
  return {row, method_.prepare(row, weights_.padded_columns())};
}

int64_t Multiplier::whole_columns() const { return weights_.columns & -method_.round_columns; }

// With few tokens, each weight is read once, and fetched just before.
void Multiplier::stream(Rows rows, const Input* inputs, int64_t count, Products out, float* scratch) const {
  const int64_t gap = ceil_div(rows.count, method_.shapes[count - 1].rows) * weights_.codes.row_bytes();
  Prefetcher prefetcher{0, weights_.bytes(method_.round_columns), gap, kLookahead};
  Pass(weights_, method_, rows, inputs, count, whole_columns()).run(out, prefetcher, scratch);
}

// With more, every token visits a block in L2 while the next block is fetched, at an even pace.
void Multiplier::revisit(Rows rows, const Input* inputs, int64_t count, Products out, const char* upcoming,
                         float* scratch) const {
  const Method& method = method_.decode ? *method_.decoded : method_;
  const Matrix form = method_.decode ? decoded_form(weights_, method_, scratch) : weights_;
  const int64_t passes = count <= method.most_tokens ? 1 : ceil_div(count, method.best_tokens);
  const int64_t tile_rows = method.shapes[ceil_div(count, passes) - 1].rows;
  const int64_t most_rows = most_block_rows(form.bytes(form.columns), count, tile_rows);
  const int64_t block_rows =
      std::min(most_rows, round_up(ceil_div(rows.count, ceil_div(rows.count, most_rows)), 4 * tile_rows));
  const int64_t row_bytes = weights_.bytes(weights_.columns);
  const int64_t tile_bytes = tile_rows * weights_.bytes(method.round_columns);  // stored, for a round

  for (int64_t row = 0; row < rows.count; row += block_rows) {
    Rows block{rows.matrix, rows.first + row, std::min(block_rows, rows.count - row)};
    const bool is_last = row + block.count == rows.count;
    const char* const next = is_last ? upcoming : weights_.codes.row(rows.matrix, block.first + block.count);
    Prefetcher prefetcher{uintptr_t(inputs), 0};  // idles on a line that is in cache
    if (next && weights_.codes.row_bytes() == row_bytes) {
      // Each prefetch costs the loop time, so one stream does the work if it can keep up.
      prefetcher = {uintptr_t(next), ceil_div(tile_bytes, passes)};
      if (prefetcher.step > kLine) {
        prefetcher.step = ceil_div(prefetcher.step, tile_rows);
        prefetcher.gap = ceil_div(block.count, tile_rows) * row_bytes;
      }
    }
    if (method_.decode) {
      decode_rows(weights_, method_, block, form, scratch);
      block = {0, 0, block.count};
    }
    for (int64_t pass = 0, done = 0; pass < passes; pass++) {
      const int64_t tokens = ceil_div(count - done, passes - pass);
      const Products products{out[done] + row, out.stride};
      Pass(form, method, block, inputs + done, tokens, whole_columns()).run(products, prefetcher, scratch);
      done += tokens;
    }
  }
}

void Multiplier::multiply(Rows rows, const Input* inputs, int64_t count, Products out, const char* upcoming,
                          float* scratch) const {
  const float *const scale = weights_.row_scale, *const bias = weights_.bias;
  const int64_t offset = rows.matrix * weights_.rows + rows.first;
  count_work(rows.count * weights_.columns * count);
  for (int64_t r = 0; scale && r < rows.count; r += 16) __builtin_prefetch(scale + offset + r, 0, 2);
  if (count <= method_.most_tokens) stream(rows, inputs, count, out, scratch);
  else revisit(rows, inputs, count, out, upcoming, scratch);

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

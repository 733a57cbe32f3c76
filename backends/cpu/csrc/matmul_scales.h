// The scales of compressed weights, as the float32 scales and offsets that decoders read. They are converted a few rows
// at a time, apart from the inner loop, which therefore serves every type of scale and size of group.
#pragma once

#include "matmul_methods.h"
#include "matmul_tables.h"

namespace hal {

class Scales {
 public:
  Scales(const Matrix& weights, const Method& method) : weights_(weights), as_tables_(method.reads_tables) {}

  // Floats from one row's scales to the next one's. Those of its padding are 0. Rows share their tables.
  int64_t row_floats() const { return as_tables_ ? 0 : row_groups(); }
  // The rows to convert at a time from `row` on: enough to repay the call, and few enough to leave L1 to the inputs.
  int64_t rows_at_once(int64_t row) const {
    if (!as_tables_) return std::max<int64_t>(256 / row_groups(), 1);
    return weights_.scales.data ? weights_.group_rows - row % weights_.group_rows : kMaxRows;
  }
  // Floats that so many rows take. Their offsets take as many again.
  int64_t floats() const {
    if (as_tables_) return (weights_.scales.data ? row_groups() : 1) * kTableFloats;
    return round_up(rows_at_once(0) * row_floats(), 16) + 16;
  }
  // Floats of scratch for each stream of rows.
  int64_t stream_floats() const { return as_tables_ ? floats() + 16 : 2 * floats(); }

  Groups groups() const;

  // Writes the scales of `rows` to `out`, and any offsets `floats()` later.
  void convert(Rows rows, float* out) const;

  // Asks for the memory that `convert` will read.
  void prefetch(Rows rows) const;

 private:
  static constexpr int64_t kTableFloats = sizeof(E4M3Table) / sizeof(float);

  int64_t row_groups() const { return ceil_div(weights_.padded_columns(), weights_.group_columns); }
  void make_tables(Rows rows, float* out) const;

  const Matrix& weights_;
  const bool as_tables_;
};

}  // namespace hal

// The scales of compressed weights, as the float32 scales and offsets that decoders read. They are converted a few rows
// at a time, apart from the inner loop, which therefore serves every type of scale and size of group.
#pragma once

#include "matmul.h"
#include "matmul_decoders.h"

namespace hal {

class Scales {
 public:
  explicit Scales(const Matrix& weights) : weights_(weights) {}

  // Floats that one row's scales take. Those of its padding are 0.
  int64_t row_floats() const { return ceil_div(weights_.padded_columns(), weights_.group_columns); }
  // The rows to convert at a time: enough to repay the call, and few enough to leave L1 to the inputs.
  int64_t rows_at_once() const { return std::max<int64_t>(256 / row_floats(), 1); }
  // Floats that so many rows take. Their offsets take as many again.
  int64_t floats() const { return round_up(rows_at_once() * row_floats(), 16) + 16; }

  Groups groups() const {
    const int shift = __builtin_ctzll(weights_.group_columns);
    const IVec of_lanes = iota() * 8 >> shift;
    if (weights_.codes.dtype == kE2M1)  // doubled
      return {shift, of_lanes, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
    return {shift, of_lanes, {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}};
  }

  // Writes the scales of `rows` to `out`, and any offsets `floats()` later.
  void convert(Rows rows, float* out) const;

  // Asks for the memory that `convert` will read.
  void prefetch(Rows rows) const;

 private:
  const Matrix& weights_;
};

}  // namespace hal

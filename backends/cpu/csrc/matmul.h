// The matrix product under linears, experts and router logits.
//
// Weights are read where the checkpoint put them, one row per output, and are never repacked. Each result is a dot
// product summed in a fixed order, so it depends neither on the other tokens nor on the number of threads.
#pragma once

#include "runtime.h"

namespace hal {

// A [count, rows, columns] tensor with adjacent columns. Mirrored by Stack in _plans.py.
struct Stack {
  const char* data;
  int64_t dtype, row_stride, matrix_stride;

  int64_t row_bytes() const { return row_stride * element_size(dtype); }
  const char* row(int64_t matrix, int64_t index) const {
    return data + (matrix * matrix_stride + index * row_stride) * element_size(dtype);
  }
};

// A stack of matrices, where a weight is (code - zero) * scale * row_scale. Mirrored by Matrix in _plans.py.
struct Matrix {
  Stack codes;
  Stack scales, zeros;     // one for each group, or null
  const float* row_scale;  // [count, rows] or null
  const float* bias;       // [count, rows] or null
  const float* smooth;     // [count, columns] or null; multiplies the input
  int64_t quantize_input, rows, columns;
  int64_t group_rows, group_columns;  // powers of two, up to 128

  // Whether decoding takes scales, as it does for fp8 and four-bit codes.
  bool is_grouped() const { return codes.dtype >= kE4M3; }
  // Whether four-bit codes are taken as unsigned, with an offset beside each scale.
  bool has_offsets() const { return zeros.data || quantize_input; }
  int64_t bytes(int64_t of_columns) const {
    return codes.dtype == kE2M1 || codes.dtype == kUInt4 ? of_columns / 2 : of_columns * element_size(codes.dtype);
  }
  // Input rows are padded with zeros to whole rounds of the inner loop.
  int64_t padded_columns() const { return round_up(columns, is_grouped() ? 128 : 64); }
  // Floats of scratch per input row, with a spare cache line so that rows use different sets.
  int64_t input_floats() const { return padded_columns() + 16; }
};

// One token's input in the form that the weights' inner loop reads, and the factor that its products still need.
struct Input {
  const void* data;
  float scale;
};

// The most that one product takes.
constexpr int64_t kMaxInputs = 192, kMaxRows = 1024;
// Multiply-adds below which one thread is done before a second has started.
constexpr int64_t kWorthThreads = 1 << 15;

// Rows [first, first + count) of one matrix of a stack.
struct Rows {
  int64_t matrix, first, count;
};

// Scratch for the results of a product: one row per input, with 16 floats to spare.
struct Products {
  float* data;
  int64_t stride;

  float* operator[](int64_t input) const { return data + input * stride; }
};

struct Method;

// A stack of weights, with the best instruction for them and for inputs of one dtype.
class Multiplier {
 public:
  Multiplier(const Matrix& weights, int64_t input_dtype);

  // Turns `row`, which holds `columns` floats and has room for `input_floats()`, into an Input, in place.
  Input prepare(int64_t matrix, float* row) const;

  // out[t][r] = inputs[t] . (row r of `rows`), scaled and with the bias added; padded with zeros to whole vectors.
  // `upcoming` is the weight row that the caller will ask for next, or null: it is only prefetched.
  void multiply(Rows rows, const Input* inputs, int64_t count, Products out, const char* upcoming,
                float* scratch) const;

  // What `multiply` needs for up to this many tokens, in whole cache lines.
  int64_t scratch_floats(int64_t tokens) const;

 private:
  int64_t whole_columns() const;  // in whole rounds of the inner loop
  void stream(Rows rows, const Input* inputs, int64_t count, Products out, float* scratch) const;
  void revisit(Rows rows, const Input* inputs, int64_t count, Products out, const char* upcoming, float* scratch) const;

  const Matrix& weights_;
  const Method& method_;
};

}  // namespace hal

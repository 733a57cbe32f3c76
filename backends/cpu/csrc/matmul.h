// The matrix product under linears, experts and router logits.
//
// Weights are read where the checkpoint put them, one row per output, and are never repacked. Each result is a dot
// product summed in a fixed order, so it depends neither on the other tokens nor on the number of threads.
#pragma once

#include "runtime.h"

namespace hal {

// A stack of matrices [count, rows, columns] and what goes with it. Mirrored by Matrix in _plans.py.
struct Matrix {
  const char* data;
  const float* scale;   // [count, rows], for int8
  const float* bias;    // [count, rows] or null
  const float* smooth;  // [count, columns] or null; multiplies the input
  int64_t dtype, quantize_input, rows, columns, row_stride, matrix_stride;

  const char* row(int64_t matrix, int64_t index) const {
    return data + (matrix * matrix_stride + index * row_stride) * element_size(dtype);
  }
  // Input rows are padded with zeros to whole steps of any instruction.
  int64_t padded_columns() const { return round_up(columns, 64); }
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
  void multiply(Rows rows, const Input* inputs, int64_t count, Products out, const char* upcoming) const;

 private:
  const Matrix& weights_;
  const Method& method_;
};

}  // namespace hal

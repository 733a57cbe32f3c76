#include "linear.h"

#include "partition.h"

namespace hal {

Status linear(const Matrix& weights, TokenRows x, int64_t tokens, TokenRows out, int64_t threads) {
  const int64_t width = weights.input_floats();
  const int64_t chunk = chunk_tokens(tokens, width * sizeof(float), 4 << 20, kMaxInputs);
  if (tokens * weights.rows * weights.columns < kWorthThreads) threads = 1;
  const Multiplier multiplier(weights, x.dtype);
  const int64_t most_rows = most_task_rows(tokens), stride = product_stride(most_rows);
  const int64_t product_floats = std::min(chunk, kMaxInputs) * stride;
  const int64_t thread_floats = product_floats + multiplier.scratch_floats(chunk);
  Scratch<float> prepared(chunk * width), products(threads * thread_floats);
  Scratch<Input> inputs(chunk);
  if (!prepared || !products || !inputs) return kOutOfMemory;

  for (int64_t start = 0; start < tokens; start += chunk) {
    const int64_t count = std::min(chunk, tokens - start);
    for_each_row(threads, count, width, [&](int64_t t, int64_t) {
      x.read(start + t, weights.columns, prepared + t * width);
      inputs[t] = multiplier.prepare(0, prepared + t * width);
    });
    // Each batch of tokens counts as a matrix of its own.
    const int64_t batches = ceil_div(count, kMaxInputs);
    const Partition partition(batches, weights.rows, most_rows, threads);
    parallel_for(threads, partition.tasks(), [&](int64_t task, int64_t thread) {
      partition.for_each_piece(task, [&](Rows piece) {
        const int64_t begin = piece.matrix * count / batches, end = (piece.matrix + 1) * count / batches;
        const Products product{products + thread * thread_floats, stride};
        multiplier.multiply({0, piece.first, piece.count}, inputs + begin, end - begin, product, nullptr,
                            product.data + product_floats);
        for (int64_t t = begin; t < end; t++) out.write(start + t, piece.first, piece.count, product[t - begin]);
      });
    });
  }
  return kOk;
}

HAL_EXPORT int hal_linear(const Matrix* weights, int64_t dtype, void* x, int64_t x_stride, int64_t tokens, void* out,
                          int64_t threads) {
  return linear(*weights, {x, dtype, x_stride}, tokens, {out, dtype, weights->rows}, threads);
}

}  // namespace hal

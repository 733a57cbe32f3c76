// Hyper-connections: the last sublayer's update, the projection to the next one's gains, and its input.
#include "linear.h"
#include "rotation.h"
#include "vec_math.h"

namespace hal::hyper_connection {

// Mirrored by HyperConnection in _plans.py.
struct Plan {
  Matrix weight;
  const float *bias, *scale;
  int64_t dtype, hidden_size, streams, mixes, sinkhorn_steps;
  double eps, norm_eps, post_scale, post_eps;

  int64_t gains() const { return mixes ? streams + streams * streams : streams; }
};

namespace {

// A token's streams go through all steps while they are in the cache, so tokens are taken in chunks of about this much.
constexpr int64_t kThreadBytes = 512 << 10;

template <class T>
void update_streams(const Plan& plan, const T* streams, const T* update, const float* gains, T* out) {
  const int64_t count = plan.streams, size = plan.hidden_size;
  for (int64_t j = 0; j < count; j++)
    for (int64_t d = 0; d < size; d += kLanes) {
      Vec kept = plan.mixes ? Vec{} : load(streams + j * size + d, size - d);
      for (int64_t i = 0; plan.mixes && i < count; i++)
        kept = fma(splat(gains[count + i * count + j]), load(streams + i * size + d, size - d), kept);
      store(out + j * size + d, fma(splat(gains[j]), load(update + d, size - d), kept), size - d);
    }
}

// Divides each of a square matrix's rows or columns, as the strides have it, by its sum.
void balance(float* matrix, int64_t count, int64_t line_stride, int64_t stride, float eps) {
  for (int64_t line = 0; line < count; line++, matrix += line_stride) {
    float sum = 0;
    for (int64_t i = 0; i < count; i++) sum += matrix[i * stride];
    for (int64_t i = 0; i < count; i++) matrix[i * stride] /= sum + eps;
  }
}

void sinkhorn(const Plan& plan, float* matrix) {
  const int64_t count = plan.streams;
  const float eps = float(plan.eps);
  for (float* row = matrix; row < matrix + count * count; row += count) {
    const float highest = *std::max_element(row, row + count);
    for (int64_t i = 0; i < count; i++) row[i] = exp(splat(row[i] - highest))[0];
  }
  balance(matrix, count, count, 1, 0);
  for (int64_t i = 0; i < count * count; i++) matrix[i] += eps;
  for (int64_t step = 0; step < plan.sinkhorn_steps; step++) {
    if (step) balance(matrix, count, count, 1, eps);
    balance(matrix, count, 1, count, eps);
  }
}

// `z` is the projection of the streams as they are, and is overwritten. `gains` is null in the final op.
template <class T> void read_out(const Plan& plan, const T* streams, float* z, T* out, float* gains) {
  const int64_t count = plan.streams, size = plan.hidden_size;
  const float factor = inverse_rms(streams, count * size, plan.norm_eps);
  for (int64_t i = 0; i < plan.weight.rows; i++)
    z[i] = z[i] * factor * plan.scale[std::min<int64_t>(i / count, 2)] + plan.bias[i];
  for (int64_t i = 0; i < count; i++) z[i] = sigmoid(splat(z[i]))[0] + float(plan.eps);
  for (int64_t d = 0; d < size; d += kLanes) {
    Vec sum{};
    for (int64_t i = 0; i < count; i++) sum = fma(splat(z[i]), load(streams + i * size + d, size - d), sum);
    store(out + d, sum, size - d);
  }
  if (!gains) return;
  for (int64_t i = count; i < 2 * count; i++)
    z[i] = float(plan.post_scale) * sigmoid(splat(z[i]))[0] + float(plan.post_eps);
  if (plan.mixes) sinkhorn(plan, z + 2 * count);
  std::copy_n(z + count, plan.gains(), gains);
}

}  // namespace

// `update`, `gains` and `new_streams` come together, or are null. All but `update` and `gains` are contiguous.
HAL_EXPORT int hal_hyper_connection(const Plan* plan, int64_t tokens, void* streams, const void* update,
                                    int64_t update_stride, const float* gains, int64_t gains_stride, void* out,
                                    float* new_gains, void* new_streams, int64_t threads) {
  const int64_t size = plan->hidden_size, width = plan->streams * size, rows = plan->weight.rows;
  const int64_t chunk = chunk_tokens(tokens, width * sizeof(float), threads * kThreadBytes, 24);
  const Scratch<float> z(chunk * rows);
  if (!z) return kOutOfMemory;
  return with_float_type(plan->dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t first = 0; first < tokens; first += chunk) {
      const int64_t count = std::min(chunk, tokens - first);
      T* const current = static_cast<T*>(update ? new_streams : streams) + first * width;
      for_each_row(threads, update ? count : 0, width, [&](int64_t i, int64_t) {
        const int64_t t = first + i;
        const T* const before = static_cast<const T*>(streams) + t * width;
        const T* const added = static_cast<const T*>(update) + t * update_stride;
        update_streams(*plan, before, added, gains + t * gains_stride, current + i * width);
      });
      const TokenRows input{current, plan->dtype, width};
      if (const Status status = linear(plan->weight, input, count, {z, kFloat32, rows}, threads)) return status;
      for_each_row(threads, count, width, [&](int64_t i, int64_t) {
        read_out(*plan, current + i * width, z + i * rows, static_cast<T*>(out) + (first + i) * size,
                 new_gains ? new_gains + (first + i) * plan->gains() : nullptr);
      });
    }
    return kOk;
  });
}

}  // namespace hal::hyper_connection

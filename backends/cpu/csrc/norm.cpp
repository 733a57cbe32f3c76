// RMSNorm, over a row or its groups, with an optional residual before it and an optional gate on either side.
#include "token_rows.h"
#include "vec_math.h"

namespace hal {

// Mirrored by Norm in _plans.py.
struct Norm {
  const float* weight;
  int64_t dtype, size, groups, gate_first, gate_is_sigmoid;
  double eps, offset, input_scale;
};

namespace {

// `sum` receives residual + input_scale * x, and is what gets normalised, as rounded.
template <class T> void normalize(const Norm& norm, const T* x, const T* residual, const T* gate, T* out, T* sum) {
  const int64_t size = norm.size;
  if (residual) {
    const Vec input_scale = splat(float(norm.input_scale));
    for (int64_t i = 0; i < size; i += kLanes)
      store(sum + i, fma(load(x + i, size - i), input_scale, load(residual + i, size - i)), size - i);
    x = sum;
  }
  const int64_t group_size = size / norm.groups;
  const bool gate_first = gate && norm.gate_first, gate_last = gate && !norm.gate_first;
  const float offset = float(norm.offset);
  for (int64_t first = 0; first < size; first += group_size) {
    const int64_t end = first + group_size;
    auto gate_at = [&](int64_t i) {
      const Vec z = load(gate + i, end - i);
      return norm.gate_is_sigmoid ? sigmoid(z) : silu(z);
    };
    auto value_at = [&](int64_t i) { return gate_first ? load(x + i, end - i) * gate_at(i) : load(x + i, end - i); };
    Vec even{}, odd{};
    for (int64_t i = first; i < end; i += kLanes) {
      const Vec value = value_at(i);
      even = std::exchange(odd, fma(value, value, even));  // two chains hide the latency of the addition
    }
    const float factor = 1 / __builtin_sqrtf(reduce_sum(even + odd) / group_size + float(norm.eps));
    for (int64_t i = first; i < end; i += kLanes) {
      const Vec y = value_at(i) * factor * (load(norm.weight + i, end - i) + offset);
      store(out + i, gate_last ? y * gate_at(i) : y, end - i);
    }
  }
}

}  // namespace

HAL_EXPORT int hal_norm(const Norm* norm, int64_t tokens, void* x, int64_t x_stride, void* residual,
                        int64_t residual_stride, void* gate, int64_t gate_stride, void* out, void* sum,
                        int64_t threads) {
  with_float_type(norm->dtype, [&](auto type) {
    using T = decltype(type);
    for_each_row(threads, tokens, norm->size, [&](int64_t t, int64_t) {
      auto row = [&](void* data, int64_t stride) { return data ? static_cast<T*>(data) + t * stride : nullptr; };
      normalize<T>(*norm, row(x, x_stride), row(residual, residual_stride), row(gate, gate_stride),
                   row(out, norm->size), row(sum, norm->size));
    });
  });
  return kOk;
}

}  // namespace hal

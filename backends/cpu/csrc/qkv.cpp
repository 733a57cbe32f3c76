// The front end of attention: projection, QK-norm, RoPE and the store.
#include "kv_cache.h"
#include "linear.h"
#include "rotation.h"

namespace hal {

// Mirrored by QKV in _plans.py.
struct QKV {
  Matrix projection;  // null for an input that is already projected
  CacheForm cache;
  const float *q_norm, *k_norm;  // with the offset added; null for no norm
  const float* frequencies;
  const int32_t* axes;
  int64_t heads, across_heads, pairs, adjacent;  // no pairs is no RoPE
  int64_t norms_values, keys_as_values, temperature_period, temperature_offset;  // no period is no temperature
  double eps, amplitude, temperature_strength;

  float temperature(int64_t position) const {
    if (!temperature_period) return 1;
    return 1 + temperature_strength * __builtin_log1p((position + temperature_offset) / temperature_period);
  }
  Rope rope() const { return {frequencies, axes, pairs, adjacent, amplitude}; }
};

namespace {

// Norms and rotates one token's q or k, and multiplies it by `gain`.
template <class T>
void transform(const QKV& plan, const Rotation& rotation, const float* weight, float gain, int64_t heads, const T* x,
               T* out) {
  const int64_t size = plan.cache.head_dim, pairs = plan.pairs;
  float factor = weight && plan.across_heads ? inverse_rms(x, heads * size, plan.eps) * gain : gain;
  for (int64_t head = 0; head < heads; head++, x += size, out += size) {
    if (weight && !plan.across_heads) factor = inverse_rms(x, size, plan.eps) * gain;
    auto normed = [&](int64_t i, int64_t left) __attribute__((always_inline)) {
      return weight ? load(x + i, left) * factor * load(weight + i, left) : load(x + i, left) * factor;
    };
    if (plan.adjacent) {
      for (int64_t i = 0, left = 2 * pairs; left > 0; i += kLanes, left -= kLanes) {
        const Vec both = normed(i, left);
        store(out + i, fma(swap_pairs(both), load(rotation.sin + i, left), both * load(rotation.cos + i, left)), left);
      }
    } else {
      for (int64_t i = 0, left = pairs; left > 0; i += kLanes, left -= kLanes) {
        const Vec first = normed(i, left), second = normed(pairs + i, left);
        const Vec cos = load(rotation.cos + i), sin = load(rotation.sin + i);
        store(out + i, fma(-second, sin, first * cos), left);
        store(out + pairs + i, fma(first, sin, second * cos), left);
      }
    }
    for (int64_t i = 2 * pairs; i < size; i += kLanes) store(out + i, normed(i, size - i), size - i);
    if (weight && plan.across_heads) weight += size;
  }
}

template <class T> void normalize_values(const QKV& plan, const T* x, T* out) {
  const int64_t size = plan.cache.value_dim;
  for (int64_t head = 0; head < plan.cache.kv_heads; head++, x += size, out += size) {
    const float factor = inverse_rms(x, size, plan.eps);
    for (int64_t i = 0; i < size; i += kLanes) store(out + i, load(x + i, size - i) * factor, size - i);
  }
}

}  // namespace

// `axis_stride` is 0 if a token has one position for all axes. `gate` is null if there is no output gate.
HAL_EXPORT int hal_qkv(const QKV* plan, int64_t tokens, void* x, int64_t x_stride, const int64_t* positions,
                       int64_t axis_stride, const int64_t* slots, void* q, void* gate, HAL_CACHE_PARAMETERS,
                       int64_t threads) {
  const Cache cache = HAL_CACHE;
  const CacheForm& form = plan->cache;
  if (!positions || !q) return kNoMemory;
  if (const int status = check_slots(form, cache, slots, tokens)) return status;
  return with_float_type(form.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t q_width = plan->heads * form.head_dim, k_width = form.kv_heads * form.head_dim;
    const int64_t v_width = form.kv_heads * form.value_dim, v_start = q_width + (plan->keys_as_values ? 0 : k_width);
    const int64_t table = round_up(Rotation::size(plan->rope()), 16);
    const Matrix& weights = plan->projection;
    const Scratch<T> keys(tokens * k_width), projected(weights.codes.data ? tokens * weights.rows : 0);
    const Scratch<T> normed(plan->norms_values ? tokens * v_width : 0);
    const Scratch<float> tables(threads * 2 * table);
    if (!keys || !projected || !normed || !tables) return kOutOfMemory;
    if (weights.codes.data) {
      if (const Status status =
              linear(weights, {x, form.dtype, x_stride}, tokens, {projected, form.dtype, weights.rows}, threads))
        return status;
      x = projected, x_stride = weights.rows;
    }
    const T* const rows = static_cast<const T*>(x);
    for_each_row(threads, tokens, q_width + k_width, [&](int64_t t, int64_t thread) {
      const Rotation rotation{tables + 2 * thread * table, tables + (2 * thread + 1) * table};
      rotation.set(plan->rope(), positions + t, axis_stride);
      const T* const row = rows + t * x_stride;
      const float gain = plan->temperature(positions[t]);
      transform(*plan, rotation, plan->q_norm, gain, plan->heads, row, static_cast<T*>(q) + t * q_width);
      transform(*plan, rotation, plan->k_norm, 1, form.kv_heads, row + q_width, keys + t * k_width);
      if (plan->norms_values) normalize_values(*plan, row + v_start, normed + t * v_width);
      if (gate) std::copy_n(row + v_start + v_width, q_width, static_cast<T*>(gate) + t * q_width);
    });
    const Heads values = plan->norms_values ? Heads{normed, v_width, form.value_dim}
                                            : Heads{rows + v_start, x_stride, form.value_dim};
    store_tokens(form, cache, {keys, k_width, form.head_dim}, values, slots, tokens, threads);
    return kOk;
  });
}

}  // namespace hal

// The front end of attention: projection, QK-norm, RoPE and the store.
#include "kv_cache.h"
#include "linear.h"
#include "vec_shuffle.h"

namespace hal {

// Mirrored by QKV in _plans.py.
struct QKV {
  Matrix projection;  // null for an input that is already projected
  CacheForm cache;
  const float *q_norm, *k_norm;  // with the offset added; null for no norm
  const float* frequencies;
  const int32_t* axes;
  int64_t heads, across_heads, pairs, adjacent;  // no pairs is no RoPE
  double eps, amplitude;
};

namespace {

// One token's cos and sin for each pair. With adjacent pairing, for each element, the first of a pair holding -sin.
struct Rotation {
  float *cos, *sin;

  static int64_t size(const QKV& plan) { return round_up(2 * plan.pairs, kLanes); }

  void set(const QKV& plan, const int64_t* position, int64_t axis_stride) const {
    for (int64_t first = 0; first < plan.pairs; first += kLanes) {
      // In float64, because float32 would lose 0.01 radians at position 100,000.
      float rest[kLanes] = {};
      uint32_t quarters[kLanes] = {};
      for (int64_t i = 0; i < std::min<int64_t>(kLanes, plan.pairs - first); i++) {
        const double angle = double(position[plan.axes[first + i] * axis_stride]) * plan.frequencies[first + i];
        const double exact = angle * 0.6366197723675814, rounded = exact + 0x1.8p52;
        quarters[i] = uint32_t(read<uint64_t>(&rounded));
        rest[i] = float((exact - (rounded - 0x1.8p52)) * 1.5707963267948966);
      }
      const Vec x = load(rest), square = x * x;  // within an eighth of a turn, where Taylor series suffice
      Vec s = splat(1.0f / 362880), c = splat(-1.0f / 3628800);
      for (float term : {-1.0f / 5040, 1.0f / 120, -1.0f / 6, 1.0f}) s = fma(s, square, splat(term));
      for (float term : {1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1.0f}) c = fma(c, square, splat(term));
      s *= x;
      const UVec quarter = read<UVec>(quarters);
      const IVec odd = (quarter & 1) != 0;
      store(cos + first, Vec(UVec(odd ? s : c) ^ ((quarter + 1) & 2) << 30) * float(plan.amplitude));
      store(sin + first, Vec(UVec(odd ? c : s) ^ (quarter & 2) << 30) * float(plan.amplitude));
    }
    for (int64_t i = plan.pairs - 1; plan.adjacent && i >= 0; i--) {
      const float c = cos[i], s = sin[i];
      cos[2 * i] = cos[2 * i + 1] = c;
      sin[2 * i] = -s;
      sin[2 * i + 1] = s;
    }
  }
};

template <class T> float inverse_rms(const T* x, int64_t size, double eps) {
  Vec even{}, odd{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec value = load(x + i, size - i);
    even = std::exchange(odd, fma(value, value, even));
  }
  return 1 / __builtin_sqrtf(reduce_sum(even + odd) / size + float(eps));
}

// Norms and rotates one token's q or k.
template <class T>
void transform(const QKV& plan, const Rotation& rotation, const float* weight, int64_t heads, const T* x, T* out) {
  const int64_t size = plan.cache.head_dim, pairs = plan.pairs;
  float factor = weight && plan.across_heads ? inverse_rms(x, heads * size, plan.eps) : 1;
  for (int64_t head = 0; head < heads; head++, x += size, out += size) {
    if (weight && !plan.across_heads) factor = inverse_rms(x, size, plan.eps);
    auto normed = [&](int64_t i, int64_t left) __attribute__((always_inline)) {
      return weight ? load(x + i, left) * factor * load(weight + i, left) : load(x + i, left);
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
    const int64_t table = round_up(Rotation::size(*plan), 16);
    const Matrix& weights = plan->projection;
    const Scratch<T> keys(tokens * k_width), projected(weights.codes.data ? tokens * weights.rows : 0);
    const Scratch<float> tables(threads * 2 * table);
    if (!keys || !projected || !tables) return kOutOfMemory;
    if (weights.codes.data) {
      if (const Status status =
              linear(weights, {x, form.dtype, x_stride}, tokens, {projected, form.dtype, weights.rows}, threads))
        return status;
      x = projected, x_stride = weights.rows;
    }
    const T* const rows = static_cast<const T*>(x);
    for_each_row(threads, tokens, q_width + k_width, [&](int64_t t, int64_t thread) {
      const Rotation rotation{tables + 2 * thread * table, tables + (2 * thread + 1) * table};
      rotation.set(*plan, positions + t, axis_stride);
      transform(*plan, rotation, plan->q_norm, plan->heads, rows + t * x_stride, static_cast<T*>(q) + t * q_width);
      transform(*plan, rotation, plan->k_norm, form.kv_heads, rows + t * x_stride + q_width, keys + t * k_width);
      if (gate) std::copy_n(rows + t * x_stride + q_width + 2 * k_width, q_width, static_cast<T*>(gate) + t * q_width);
    });
    store_tokens(form, cache, {keys, k_width, form.head_dim}, {rows + q_width + k_width, x_stride, form.head_dim},
                 slots, tokens, threads);
    return kOk;
  });
}

}  // namespace hal

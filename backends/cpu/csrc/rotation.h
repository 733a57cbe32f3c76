// RoPE's angles and the RMS of a row, which the front ends and pooling share.
#pragma once

#include "runtime.h"
#include "vec_shuffle.h"

namespace hal {

// Mirrored by Rope in _plans.py.
struct Rope {
  const float* frequencies;
  const int32_t* axes;
  int64_t pairs, adjacent;  // no pairs is no RoPE
  double amplitude;
};

// One token's cos and sin for each pair. With adjacent pairing, for each element, the first of a pair holding -sin.
struct Rotation {
  float *cos, *sin;

  static int64_t size(const Rope& rope) { return round_up(2 * rope.pairs, kLanes); }

  void set(const Rope& rope, const int64_t* position, int64_t axis_stride) const {
    for (int64_t first = 0; first < rope.pairs; first += kLanes) {
      // In float64, because float32 would lose 0.01 radians at position 100,000.
      float rest[kLanes] = {};
      uint32_t quarters[kLanes] = {};
      for (int64_t i = 0; i < std::min<int64_t>(kLanes, rope.pairs - first); i++) {
        const double angle = double(position[rope.axes[first + i] * axis_stride]) * rope.frequencies[first + i];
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
      store(cos + first, Vec(UVec(odd ? s : c) ^ ((quarter + 1) & 2) << 30) * float(rope.amplitude));
      store(sin + first, Vec(UVec(odd ? c : s) ^ (quarter & 2) << 30) * float(rope.amplitude));
    }
    for (int64_t i = rope.pairs - 1; rope.adjacent && i >= 0; i--) {
      const float c = cos[i], s = sin[i];
      cos[2 * i] = cos[2 * i + 1] = c;
      sin[2 * i] = -s;
      sin[2 * i + 1] = s;
    }
  }

  // Turns the 2 * pairs elements at `x`, in place.
  void turn(const Rope& rope, float* x) const {
    for (int64_t i = 0, left = 2 * rope.pairs; rope.adjacent && left > 0; i += kLanes, left -= kLanes) {
      const Vec both = load(x + i, left);
      store(x + i, fma(swap_pairs(both), load(sin + i, left), both * load(cos + i, left)), left);
    }
    for (int64_t i = 0, left = rope.pairs; !rope.adjacent && left > 0; i += kLanes, left -= kLanes) {
      const Vec first = load(x + i, left), second = load(x + rope.pairs + i, left);
      store(x + i, fma(-second, load(sin + i), first * load(cos + i)), left);
      store(x + rope.pairs + i, fma(first, load(sin + i), second * load(cos + i)), left);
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

// An RMSNorm in place. `weight` may be null.
inline void normalize_row(float* x, int64_t size, const float* weight, double eps) {
  const float factor = inverse_rms(x, size, eps);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec normed = load(x + i, size - i) * factor;
    store(x + i, weight ? normed * load(weight + i, size - i) : normed, size - i);
  }
}

}  // namespace hal

// The softmax of a block of query rows. Scores are in units of ln 2, so weights are powers of two.
#pragma once

#include <cfloat>

#include "product.h"
#include "vec_math.h"

namespace hal {

constexpr double kLog2E = 1.4426950408889634;

// 2^x for x <= 0, to 2 ulps. Exactly 1 at 0, and exactly 0 below -100, which keeps products clear of subnormals.
HAL_INLINE Vec weight_of(Vec x) {
  const Vec shifted = x + (kRoundingShift + 127), fraction = x - (shifted - (kRoundingShift + 127));
  Vec p = splat(1.326472731e-3f);
  p = fma(p, fraction, splat(9.671512991e-3f));
  p = fma(p, fraction, splat(5.550733581e-2f));
  p = fma(p, fraction, splat(2.402224243e-1f));
  p = fma(p, fraction, splat(6.931470037e-1f));
  p = fma(p, fraction, splat(1.0f));
  return Vec(IVec(p * Vec(UVec(shifted) << 23)) & ~(x < -100.0f));
}

struct Range {
  int64_t first, last;

  int64_t size() const { return last - first; }
  Range operator&(const Range& other) const { return {std::max(first, other.first), std::min(last, other.last)}; }
  Range operator-(int64_t origin) const { return {first - origin, last - origin}; }
};

// For each row: the weighted sum of values, the sum of weights lane by lane, and the score that weighs 1.
// Merging with a row that has seen no key leaves all three exactly as they were.
class Softmax {
 public:
  // `width` is the head size, rounded up to whole vectors.
  Softmax(float* memory, int64_t width) : memory_(memory), width_(width) {}
  static int64_t row_floats(int64_t width) { return round_up(width + kLanes + 1, 16); }

  int64_t stride() const { return row_floats(width_); }
  float* values(int64_t row) const { return memory_ + row * stride(); }
  Softmax from(int64_t row) const { return {values(row), width_}; }

  void clear(int64_t rows) const {
    std::memset(memory_, 0, rows * stride() * sizeof(float));
    for (int64_t row = 0; row < rows; row++) peak(row) = -FLT_MAX;  // finite, so that no -inf is taken from -inf
  }

  void clear_values(int64_t rows) const {
    for (int64_t row = 0; row < rows; row++) std::memset(values(row), 0, width_ * sizeof(float));
  }

  // Hides the scores in `span`, whole vectors, that are not `seen`, and makes the highest of the rest the row's peak.
  HAL_INLINE void admit(int64_t row, float* scores, Range span, Range seen) const {
    auto hide = [&](int64_t i) {
      const IVec key = iota() + int32_t(i), is_seen = (key >= int32_t(seen.first)) & (key < int32_t(seen.last));
      store(scores + i, is_seen ? load(scores + i) : splat(-kInf));
    };
    for (int64_t i = span.first; i < std::min(seen.first, span.last); i += kLanes) hide(i);
    for (int64_t i = span.last; i > std::max(seen.last, span.first); i -= kLanes) hide(i - kLanes);

    Vec even = splat(-FLT_MAX), odd = even;
    int64_t i = span.first;
    for (; i + kLanes < span.last; i += 2 * kLanes) {
      even = max(load(scores + i), even);
      odd = max(load(scores + i + kLanes), odd);
    }
    if (i < span.last) even = max(load(scores + i), even);
    peak(row) = reduce_max(max(even, odd));
  }

  // Turns admitted scores into weights, in place, and sums them. As pairs they are summed as they were rounded.
  template <class Word> HAL_INLINE void weigh(int64_t row, float* scores, Range span) const {
    const Vec highest = splat(peak(row));
    auto weight = [&](int64_t i) { return weight_of(load(scores + i) - highest); };
    Vec total{};
    if constexpr (std::is_same_v<Word, Pair>) {
      UVec ones = UVec{} + 0x3f803f80;
      pin(ones);  // or GCC 12 for Arm loads this constant as a float16
      for (int64_t i = span.first; i < span.last; i += 2 * kLanes) {
        const UVec pairs = narrow_to_bf16(weight(i), weight(i + kLanes));
        write(scores + (i >> 1), pairs);
        total = dot_bf16(total, pairs, ones);
      }
    } else {
      for (int64_t i = span.first; i < span.last; i += kLanes) {
        const Vec weights = weight(i);
        store(scores + i, weights);
        total += weights;
      }
    }
    store(weights(row), total);
  }

  // Adds the softmax of later keys.
  void merge(const Softmax later, int64_t rows) const {
    for (int64_t row = 0, end = width_ + kLanes; row < rows; row++) {
      // Which of the two peaks is higher is a toss-up, so it is an index and not a branch.
      float* const sums[] = {values(row), later.values(row)};
      const bool rises = sums[1][end] > sums[0][end];
      const float *const high = sums[rises], *const low = sums[!rises];
      const Vec factor = weight_of(splat(low[end] - high[end]));
      _Pragma("GCC unroll 2") for (int64_t i = 0; i < end; i += kLanes)
        store(sums[0] + i, fma(load(low + i), factor, load(high + i)));
      sums[0][end] = high[end];
    }
  }

  // `sink` is one more score, with no value; -inf for none. `lse`, unless null, gets the natural log-sum-exp.
  template <class T> void finish(int64_t row, float sink, T* out, int64_t size, float* lse) const {
    float total = reduce_sum(load(weights(row))), own = 1, highest = peak(row);
    if (sink != -kInf) {
      highest = std::max(highest, sink);
      own = weight_of(splat(peak(row) - highest))[0];
      total = total * own + weight_of(splat(sink - highest))[0];
    }
    if (lse) *lse = float((double(highest) + __builtin_log2f(total)) / kLog2E);
    const float factor = total == 0 ? 0 : own / total, *const sums = values(row);
    for (int64_t i = 0; i < size; i += kLanes) store(out + i, load(sums + i) * factor, size - i);
  }

 private:
  float* weights(int64_t row) const { return values(row) + width_; }
  float& peak(int64_t row) const { return values(row)[width_ + kLanes]; }

  float* memory_;
  int64_t width_;
};

}  // namespace hal

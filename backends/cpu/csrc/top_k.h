// The highest k of many scores, found by bisecting on their bits. Every pass is a vector count, with no branch to miss.
#pragma once

#include "runtime.h"

namespace hal {

// Rewrites scores as integers in the same order, NaN counting as -inf, and pads them to a whole vector with INT32_MIN.
inline void to_ranks(float* scores, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec score = load(scores + i);
    const IVec bits = IVec(score == score ? score : splat(-kInf));
    const IVec rank = bits ^ IVec(UVec(bits >> 31) >> 1);
    write(scores + i, iota() < int32_t(count - i) ? rank : IVec{} + INT32_MIN);
  }
}

inline int64_t count_above(const float* ranks, int64_t count, int32_t threshold) {
  IVec above{};
  _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i += kLanes)
    above = read<IVec>(ranks + i) > threshold ? above + 1 : above;
  return reduce(above, [](IVec a, IVec b) { return a + b; });
}

// Writes the places of the min(k, count) highest scores in ascending order, and returns how many those are. Of equal
// scores it takes the earlier. `scores` has room for a whole last vector, and is overwritten.
inline int64_t top_k(float* scores, int64_t count, int64_t k, int32_t* chosen) {
  if (count <= k || !k) {
    for (int64_t i = 0; i < std::min(count, k); i++) chosen[i] = int32_t(i);
    return std::min(count, k);
  }
  to_ranks(scores, count);
  // More than k lie above `low`, and `above`, which is at most k, above `high`.
  int64_t low = INT32_MIN, high = INT32_MAX, above = 0;
  while (high - low > 1 && above < k) {
    const int64_t middle = low + (high - low) / 2, found = count_above(scores, count, int32_t(middle));
    if (found > k) low = middle;
    else high = middle, above = found;
  }
  for (int64_t i = 0, taken = 0, ties = k - above; taken < k; i++) {
    const int32_t rank = read<int32_t>(scores + i);
    chosen[taken] = int32_t(i);
    taken += rank > high;
    if (__builtin_expect(rank == high && ties, 0)) taken++, ties--;
  }
  return k;
}

}  // namespace hal

// Turning vectors of partial sums into results, four at a time, which takes far fewer shuffles than one by one.
#pragma once

#include <type_traits>

#include "vec_shuffle.h"

namespace hal {

using Quad = float __attribute__((vector_size(16)));
using IQuad = int32_t __attribute__((vector_size(16)));

// In each group of four lanes: lanes First and First + 2 of one vector, and then those of the other.
template <int First> constexpr int alternate_in_quads(int i) {
  return i / 4 * 4 + i % 2 * 2 + First + i % 4 / 2 * kLanes;
}

// Each vector's lanes are added in the same order. V is Vec or IVec.
template <class V> HAL_INLINE auto sum_lanes(V a, V b, V c, V d) {
  auto add_neighbours = [](V x, V y) __attribute__((always_inline)) {
    return V(shuffle<alternate_in_quads<0>>(Vec(x), Vec(y))) + V(shuffle<alternate_in_quads<1>>(Vec(x), Vec(y)));
  };
  V sums = add_neighbours(add_neighbours(a, b), add_neighbours(c, d));
  if constexpr (kLanes > 8) sums += swap_lanes<8 % kLanes>(sums, std::make_index_sequence<kLanes>{});
  if constexpr (kLanes > 4) sums += swap_lanes<4 % kLanes>(sums, std::make_index_sequence<kLanes>{});
  return read<std::conditional_t<std::is_same_v<V, Vec>, Quad, IQuad>>(&sums);
}

HAL_INLINE void transpose_quads(Quad (&rows)[4]) {
  HAL_UNROLL for (int round = 0; round < 2; round++) {
    auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
    auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
    const Quad a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    rows[0] = low(a, c), rows[1] = high(a, c), rows[2] = low(b, d), rows[3] = high(b, d);
  }
}

template <int Half> constexpr int same_halves(int i) {
  return i % (kLanes / 2) + Half * kLanes / 2 + i / (kLanes / 2) * kLanes;
}

// The low halves of `a` and `b` side by side, or their high halves.
HAL_INLINE UVec join_halves(UVec a, UVec b, bool high) {
  return UVec(high ? shuffle<same_halves<1>>(Vec(a), Vec(b)) : shuffle<same_halves<0>>(Vec(a), Vec(b)));
}

}  // namespace hal

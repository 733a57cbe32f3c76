// The gated delta rule for one value head, on float32 operands: a token at a time, or a chunk at a time.
#pragma once

#include "product.h"
#include "vec_shuffle.h"

namespace hal {

constexpr int64_t kChunk = 16;

// The normalised keys and queries of up to kChunk tokens, which a key head's value heads share.
struct KeyChunk {
  int64_t tokens, size, stride;  // stride is the key size, rounded up to whole vectors
  float* rows;                   // [2 * tokens, stride]: the keys, then the queries
  float* columns;                // [stride, kChunk]: the keys, transposed
  float* overlaps;               // [2 * tokens, kChunk]: rows @ columns

  void find_overlaps() const {
    const int64_t width = round_up(tokens, kLanes);
    for (int64_t t = 0; t < width; t += kLanes)
      for (int64_t d = 0; d < stride; d += kLanes) {
        Vec square[kLanes];
        HAL_UNROLL for (int i = 0; i < kLanes; i++) square[i] = load(rows + std::min(t + i, tokens - 1) * stride + d);
        transpose(square);
        HAL_UNROLL for (int i = 0; i < kLanes; i++) store(columns + (d + i) * kChunk + t, square[i]);
      }
    multiply({2 * tokens, width, size}, rows, stride, Strips<const float>{columns, kChunk}, {overlaps, kChunk}, 0);
  }
};

// One value head's side of those tokens.
struct ValueChunk {
  int64_t width;  // the value size, rounded up to whole strips for a chunk and to whole vectors for a step
  float* values;  // [tokens, width]; the rule overwrites them with its updates
  float*
      reads;  // [2 * tokens, width]: what the keys, then the queries, read from the state; then outputs for the latter
  float decay[kChunk], beta[kChunk];
};

// One token, on a row-major state, which is read twice and written once. `next` is memory that will be wanted after it.
inline void run_step(const KeyChunk& keys, const ValueChunk& head, const Strips<float> state, Ahead next) {
  const int64_t width = head.width;
  const float *const k = keys.rows, *const q = k + keys.stride;
  float *const update = head.values, *const out = head.reads + width;
  // A band of rows at a time, which fetches the one after it, so that memory is read in its own order.
  constexpr int64_t kBand = 16;
  AheadList list;
  for (int64_t d = 0; d < keys.size; d += kBand) {
    const int64_t later = std::min(kBand, keys.size - d - kBand);
    if (later > 0 && state.row_stride == width) list.add(state.at(d + kBand, 0), later * width * sizeof(float));
    multiply({2, width, std::min(kBand, keys.size - d)}, k + d, keys.stride, state.from(d), {head.reads, width}, d > 0,
             list.take());
  }
  Vec products{};
  for (int64_t d = 0; d < keys.stride; d += kLanes) products = fma(load(q + d), load(k + d), products);
  const Vec overlap = splat(reduce_sum(products)), decay = splat(head.decay[0]), beta = splat(head.beta[0]);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec change = fma(-decay, load(head.reads + i), load(update + i)) * beta;
    store(update + i, change);
    store(out + i, fma(overlap, change, decay * load(out + i)));
  }
  for (int64_t d = 0, size = keys.size; d < size; d++) {
    float* const row = state.at(d, 0);
    next.share(d, size).fetch_now();
    const Vec key = splat(k[d]);
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < width; i += kLanes)
      store(row + i, fma(key, load(update + i), decay * load(row + i)));
  }
}

// Several tokens in three products with the state S as it was before them. With fade(t, s) the decay after token s up
// to token t, and fade(t) that from the start:
//
//   update[t] = beta[t] * (v[t] - fade(t) * k[t] @ S - sum over s < t of fade(t, s) * (k[t] . k[s]) * update[s])
//   out[t]    = fade(t) * q[t] @ S + sum over s <= t of fade(t, s) * (q[t] . k[s]) * update[s]
//   S         = fade(last) * S + sum over s of outer(k[s], fade(last, s) * update[s])
inline void run_chunk(const KeyChunk& keys, const ValueChunk& head, const Strips<float>& state) {
  const int64_t tokens = keys.tokens, width = head.width;
  multiply({2 * tokens, width, keys.size}, keys.rows, keys.stride, state.from(0), {head.reads, width}, 0);

  // Fades are running products: differences of summed logarithms would cancel after one strong decay.
  auto flushed = [](Vec x) { return x < 1e-30f ? Vec{} : x; };
  float fades[kChunk] = {}, from_start[kChunk], key_terms[kChunk][kChunk], query_terms[kChunk][kChunk], whole = 1;
  for (int64_t t = 0; t < tokens; t++) {
    from_start[t] = whole = flushed(splat(whole * head.decay[t]))[0];
    for (int64_t s = 0; s <= t; s += kLanes) {
      const Vec fade = iota() == int32_t(t - s) ? splat(1) : flushed(load(fades + s) * head.decay[t]);
      store(fades + s, fade);
      store(key_terms[t] + s, -fade * load(keys.overlaps + t * kChunk + s));
      store(query_terms[t] + s, fade * load(keys.overlaps + (tokens + t) * kChunk + s));
    }
  }

  constexpr int kVectors = kStrip / kLanes;
  for (int64_t t = 0; t < tokens; t++)
    for (int64_t i = 0; i < width; i += kStrip) {
      float *const updates = head.values + i, *const out = head.reads + (tokens + t) * width + i;
      Vec change[kVectors], sum[kVectors];
      HAL_UNROLL for (int v = 0; v < kVectors; v++) {
        change[v] = fma(splat(-from_start[t]), load(head.reads + t * width + i + v * kLanes),
                        load(updates + t * width + v * kLanes));
        sum[v] = load(out + v * kLanes) * from_start[t];
      }
      for (int64_t s = 0; s < t; s++)
        HAL_UNROLL for (int v = 0; v < kVectors; v++) {
          const Vec earlier = load(updates + s * width + v * kLanes);
          change[v] = fma(splat(key_terms[t][s]), earlier, change[v]);
          sum[v] = fma(splat(query_terms[t][s]), earlier, sum[v]);
        }
      HAL_UNROLL for (int v = 0; v < kVectors; v++) {
        change[v] *= head.beta[t];
        store(updates + t * width + v * kLanes, change[v]);
        store(out + v * kLanes, fma(splat(query_terms[t][t]), change[v], sum[v]));
      }
    }

  const auto faded = Strips<float>::packed(head.reads, tokens);  // the keys' reads are spent
  for (int64_t t = 0; t < tokens; t++)
    for (int64_t i = 0; i < width; i += kLanes) store(faded.at(t, i), load(head.values + t * width + i) * fades[t]);
  multiply({keys.size, width, tokens}, keys.columns, kChunk, faded.from(0), state, whole);
}

}  // namespace hal

// The recurrence of one value head, on float32 operands: a token at a time, or a chunk at a time.
//
//   S = decay * S;  update = beta * (v - k @ S);  S += outer(k, update);  out = q @ S
//
// The decay is one number, or one for each row of S. Mamba-2 has no correction k @ S, and adds skip * v to its output.
#pragma once

#include "product.h"
#include "vec_math.h"
#include "vec_shuffle.h"

namespace hal {

constexpr int64_t kChunk = 16;

// The keys and queries of up to kChunk tokens, which a key head's value heads share.
struct KeyChunk {
  int64_t tokens, size, stride;  // stride is the key size, rounded up to whole vectors
  float* rows;                   // [2 * tokens, stride]: the keys, then the queries
  float* columns;                // [stride, kChunk]: the keys, transposed
  float* overlaps;               // [2 * tokens, kChunk]: rows @ columns

  float* key(int64_t token) const { return rows + token * stride; }
  float* query(int64_t token) const { return rows + (tokens + token) * stride; }

  // For a chunk. With a decay for each channel, the overlaps are each value head's own.
  void prepare(bool per_channel) const {
    transpose_into(rows, tokens, columns);
    if (per_channel) return;
    multiply({2 * tokens, round_up(tokens, kLanes), size}, rows, stride, Strips<const float>{columns, kChunk},
             {overlaps, kChunk}, 0);
  }

  void transpose_into(const float* from, int64_t count, float* to) const {
    for (int64_t t = 0; t < count; t += kLanes)
      for (int64_t d = 0; d < stride; d += kLanes) {
        Vec square[kLanes];
        HAL_UNROLL for (int i = 0; i < kLanes; i++) square[i] = load(from + std::min(t + i, count - 1) * stride + d);
        transpose(square);
        HAL_UNROLL for (int i = 0; i < kLanes; i++) store(to + (d + i) * kChunk + t, square[i]);
      }
  }
};

// One value head's side of those tokens.
struct ValueChunk {
  int64_t width;  // the value size, rounded up to whole strips for a chunk and to whole vectors for a step
  bool per_channel, corrects;
  float* values;             // [tokens, width]; the rule overwrites them with its updates
  float* reads;              // [2 * tokens, width]: what the keys, then the queries, read; then outputs for the latter
  float *log_decay, *decay;  // [tokens], or if per channel [tokens, the keys' stride]
  float *faded, *faded_columns;  // scratch, as large as the keys' rows and columns
  float beta[kChunk] = {}, skip = 0;

  void find_decays(int64_t count) const {
    for (int64_t i = 0; i < count; i += kLanes) store(decay + i, exp(load(log_decay + i)));
  }
};

// Fades are running products: differences of summed logarithms would cancel after one strong decay, and their
// inverses would overflow. Flushing keeps them clear of subnormals, which are slow.
HAL_INLINE Vec flushed(Vec x) { return abs(x) < 1e-30f ? Vec{} : x; }

// Writes the keys and queries to `head.faded`, each channel times its decay since the chunk's start.
inline const float* fade_rows(const KeyChunk& keys, const ValueChunk& head) {
  for (int64_t d = 0; d < keys.stride; d += kLanes) {
    Vec fade = splat(1);
    for (int64_t t = 0; t < keys.tokens; t++) {
      fade = flushed(fade * load(head.decay + t * keys.stride + d));
      for (const int64_t row : {t, keys.tokens + t})
        store(head.faded + row * keys.stride + d, load(keys.rows + row * keys.stride + d) * fade);
    }
  }
  return head.faded;
}

// Fills `head.reads` from a state that may be in memory: a band of rows at a time, which fetches the one after it, so
// that memory is read in its own order. The last band fetches `next`.
inline void read_state(const KeyChunk& keys, const ValueChunk& head, const Strips<float>& state, Ahead next = {}) {
  const int64_t width = head.width, first = head.corrects ? 0 : keys.tokens;
  const float* const rows = (head.per_channel ? fade_rows(keys, head) : keys.rows) + first * keys.stride;
  const bool is_row_major = state.row_stride == width && state.strip_stride == kStrip;
  const int64_t band = is_row_major ? 16 : keys.size;
  AheadList list;
  for (int64_t d = 0; d < keys.size; d += band) {
    const int64_t later = std::min(band, keys.size - d - band);
    if (later > 0) list.add(state.at(d + band, 0), later * width * sizeof(float));
    multiply({2 * keys.tokens - first, width, std::min(band, keys.size - d)}, rows + d, keys.stride, state.from(d),
             {head.reads + first * width, width}, d > 0, later > 0 ? list.take() : next);
  }
}

// One token. The state is read twice and written once. `next` is memory that will be wanted after it.
inline void run_step(const KeyChunk& keys, const ValueChunk& head, const Strips<float> state, Ahead next) {
  const int64_t width = head.width;
  const float *const k = keys.key(0), *const q = keys.query(0);
  float *const update = head.values, *const out = head.reads + width;
  read_state(keys, head, state);
  Vec products{};
  for (int64_t d = 0; d < keys.stride; d += kLanes) products = fma(load(q + d), load(k + d), products);
  const Vec overlap = splat(reduce_sum(products)), fade = splat(head.per_channel ? 1 : head.decay[0]);
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec change = load(update + i), sum = fade * load(out + i);
    if (head.corrects) change = fma(-fade, load(head.reads + i), change);
    else sum = fma(splat(head.skip), change, sum);
    change *= head.beta[0];
    store(update + i, change);
    store(out + i, fma(overlap, change, sum));
  }
  const int64_t decay_step = head.per_channel;
  const float* const decays = head.decay;
  for (int64_t d = 0, size = keys.size; d < size; d++) {
    next.share(d, size).fetch_now();
    const Vec key = splat(k[d]), decay = splat(decays[d * decay_step]);
    _Pragma("GCC unroll 4") for (int64_t i = 0; i < width; i += kLanes)
      store(state.at(d, i), fma(key, load(update + i), decay * load(state.at(d, i))));
  }
}

// With fade(t, s) the decay after token s up to token t, and s <= t.
struct ChunkTerms {
  float of_keys[kChunk][kChunk];     // -(k[t] . fade(t, s) * k[s])
  float of_queries[kChunk][kChunk];  // q[t] . fade(t, s) * k[s]
  float of_reads[kChunk];            // the decay that a token's reads still lack

  void find_for_one_decay(const KeyChunk& keys, const ValueChunk& head) {
    float fades[kChunk] = {}, whole = 1;
    for (int64_t t = 0; t < keys.tokens; t++) {
      of_reads[t] = whole = flushed(splat(whole * head.decay[t]))[0];
      for (int64_t s = 0; s <= t; s += kLanes) {
        const Vec fade = iota() == int32_t(t - s) ? splat(1) : flushed(load(fades + s) * head.decay[t]);
        store(fades + s, fade);
        store(of_keys[t] + s, -fade * load(keys.overlaps + t * kChunk + s));
        store(of_queries[t] + s, fade * load(keys.overlaps + (keys.tokens + t) * kChunk + s));
      }
    }
  }

  // The decay does not factor out of the sums, so the earlier keys themselves fade, token by token.
  void find_per_channel(const KeyChunk& keys, const ValueChunk& head) {
    for (int64_t t = 0; t < keys.tokens; t++) {
      of_reads[t] = 1;
      const float *const k = keys.key(t), *const q = keys.query(t), *const decay = head.decay + t * keys.stride;
      for (int64_t s = 0; s <= t; s += kLanes) {
        const IVec is_earlier = iota() < int32_t(t - s);
        const float* const from = (s == t ? keys.columns : head.faded_columns) + s;
        float* const to = head.faded_columns + s;
        Vec with_key[2] = {}, with_query[2] = {};
        for (int64_t d = 0; d < keys.stride; d += 2)
          HAL_UNROLL for (int i = 0; i < 2; i++) {
            const Vec before = load(from + (d + i) * kChunk);
            const Vec now = is_earlier ? flushed(before * decay[d + i]) : before;
            store(to + (d + i) * kChunk, now);
            with_key[i] = fma(splat(k[d + i]), now, with_key[i]);
            with_query[i] = fma(splat(q[d + i]), now, with_query[i]);
          }
        store(of_keys[t] + s, -(with_key[0] + with_key[1]));
        store(of_queries[t] + s, with_query[0] + with_query[1]);
      }
    }
  }
};

// Several tokens' updates and outputs, from the state S as it was before them. With fade(t) the decay from the start:
//
//   update[t] = beta[t] * (v[t] - fade(t) * k[t] @ S - sum over s < t of (k[t] . fade(t, s) * k[s]) * update[s])
//   out[t]    = fade(t) * q[t] @ S + sum over s <= t of (q[t] . fade(t, s) * k[s]) * update[s]
inline void solve_chunk(const KeyChunk& keys, const ValueChunk& head, const Strips<float>& state, Ahead next) {
  const int64_t tokens = keys.tokens, width = head.width;
  read_state(keys, head, state, next);
  ChunkTerms terms;
  if (head.per_channel) terms.find_per_channel(keys, head);
  else terms.find_for_one_decay(keys, head);

  constexpr int kVectors = kStrip / kLanes;
  auto solve = [&](auto corrects) __attribute__((always_inline)) {
    for (int64_t t = 0; t < tokens; t++)
      for (int64_t i = 0; i < width; i += kStrip) {
        float *const updates = head.values + i, *const out = head.reads + (tokens + t) * width + i;
        const float* const key_read = head.reads + t * width + i;
        Vec change[kVectors], sum[kVectors];
        HAL_UNROLL for (int v = 0; v < kVectors; v++) {
          change[v] = load(updates + t * width + v * kLanes);
          sum[v] = load(out + v * kLanes) * terms.of_reads[t];
          if (corrects) change[v] = fma(splat(-terms.of_reads[t]), load(key_read + v * kLanes), change[v]);
          else sum[v] = fma(splat(head.skip), change[v], sum[v]);
        }
        for (int64_t s = 0; s < t; s++)
          HAL_UNROLL for (int v = 0; v < kVectors; v++) {
            const Vec earlier = load(updates + s * width + v * kLanes);
            if (corrects) change[v] = fma(splat(terms.of_keys[t][s]), earlier, change[v]);
            sum[v] = fma(splat(terms.of_queries[t][s]), earlier, sum[v]);
          }
        HAL_UNROLL for (int v = 0; v < kVectors; v++) {
          change[v] *= head.beta[t];
          store(updates + t * width + v * kLanes, change[v]);
          store(out + v * kLanes, fma(splat(terms.of_queries[t][t]), change[v], sum[v]));
        }
      }
  };
  if (head.corrects) solve(std::true_type{});
  else solve(std::false_type{});
}

// Moves the state on by the chunk's first `count` tokens, whose updates are known. It overwrites `head.reads`.
//
//   S = fade(last) * S + sum over s of outer(fade(last, s) * k[s], update[s])
inline void apply_chunk(const KeyChunk& keys, const ValueChunk& head, int64_t count, const Strips<float>& state) {
  const int64_t width = head.width;
  if (!head.per_channel) {
    const auto faded = Strips<float>::packed(head.reads, count);
    Vec fade = splat(1);
    for (int64_t t = count - 1; t >= 0; t--) {
      for (int64_t i = 0; i < width; i += kLanes) store(faded.at(t, i), load(head.values + t * width + i) * fade);
      fade = flushed(fade * head.decay[t]);
    }
    return multiply({keys.size, width, count}, keys.columns, kChunk, faded.from(0), state, fade[0]);
  }
  for (int64_t d = 0; d < keys.stride; d += kLanes) {
    Vec fade = splat(1);
    for (int64_t t = count - 1; t >= 0; t--) {
      store(head.faded + t * keys.stride + d, load(keys.key(t) + d) * fade);
      fade = flushed(fade * load(head.decay + t * keys.stride + d));
    }
    for (int64_t row = d; row < std::min(d + kLanes, keys.size); row++) {
      const Vec whole = splat(fade[row - d]);
      for (int64_t i = 0; i < width; i += kLanes) store(state.at(row, i), load(state.at(row, i)) * whole);
    }
  }
  keys.transpose_into(head.faded, count, head.faded_columns);
  multiply({keys.size, width, count}, head.faded_columns, kChunk, Strips<const float>{head.values, width}, state, 1);
}

}  // namespace hal

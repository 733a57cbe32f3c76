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
constexpr int64_t kFewTokens = 5;  // up to here, a state is updated a row at a time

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

// Fills `head.reads`, while it fetches `next`.
inline void read_state(const KeyChunk& keys, const ValueChunk& head, const Strips<float>& state, Ahead next) {
  const int64_t width = head.width, first = head.corrects ? 0 : keys.tokens;
  const float* const rows = (head.per_channel ? fade_rows(keys, head) : keys.rows) + first * keys.stride;
  multiply({2 * keys.tokens - first, width, keys.size}, rows, keys.stride, state.from(0),
           {head.reads + first * width, width}, 0, next);
}

// S = decay * S + the sum of outer(key, update) over a few tokens, a row at a time, which is the order of memory. The
// decay is one number or one for each row, and the keys have faded already.
template <int Count>
void add_few(const KeyChunk& keys, const ValueChunk& head, const float* faded_keys, const float* decays,
             const Strips<float> state, Ahead next) {
  const int64_t width = head.width, size = keys.size, stride = keys.stride, decay_step = head.per_channel;
  const float* const updates = head.values;
  for (int64_t d = 0; d < size; d++) {
    if (d % 4 == 0) next.part(d, std::min(d + 4, size), size).fetch_now();
    const Vec decay = splat(decays[d * decay_step]);
    Vec key[Count];
    HAL_UNROLL for (int t = 0; t < Count; t++) key[t] = splat(faded_keys[t * stride + d]);
    for (int64_t strip = 0; strip < width; strip += kStrip) {
      float* const row = state.at(d, strip);
      HAL_UNROLL for (int i = 0; i < kStrip; i += kLanes) {
        if (strip + i == width) break;
        Vec sum = decay * load(row + i);
        HAL_UNROLL for (int t = 0; t < Count; t++) sum = fma(key[t], load(updates + t * width + strip + i), sum);
        store(row + i, sum);
      }
    }
  }
}

// One token without the correction. Its update is known beforehand, so one pass over the state also gives the output.
inline void run_uncorrected_step(const KeyChunk& keys, const ValueChunk& head, const Strips<float> state) {
  constexpr int kVectors = kStrip / kLanes, kRowsAhead = 12;
  const float *const k = keys.key(0), *const q = keys.query(0);
  const int64_t width = head.width, size = keys.size;
  const Vec decay = splat(head.decay[0]);
  for (int64_t strip = 0; strip < width; strip += kStrip) {
    const int64_t vectors = std::min<int64_t>(kVectors, (width - strip) / kLanes);
    Vec update[kVectors], out[kVectors];
    HAL_UNROLL for (int v = 0; v < kVectors; v++) {
      const Vec value = v < vectors ? load(head.values + strip + v * kLanes) : Vec{};
      update[v] = value * head.beta[0], out[v] = value * head.skip;
    }
    for (int64_t d = 0; d < size; d++) {
      float* const row = state.at(d, strip);
      prefetch(row + kRowsAhead * state.row_stride, kStrip * sizeof(float));
      const Vec key = splat(k[d]), query = splat(q[d]);
      HAL_UNROLL for (int v = 0; v < kVectors; v++) {
        if (v == vectors) break;
        const Vec entry = fma(key, update[v], decay * load(row + v * kLanes));
        store(row + v * kLanes, entry);
        out[v] = fma(query, entry, out[v]);
      }
    }
    HAL_UNROLL for (int v = 0; v < kVectors; v++)
      if (v < vectors) store(head.reads + width + strip + v * kLanes, out[v]);
  }
}

// One token. The state is read twice and written once. `next` is memory that will be wanted after it.
inline void run_step(const KeyChunk& keys, const ValueChunk& head, const Strips<float> state, Ahead next) {
  const int64_t width = head.width;
  const float *const k = keys.key(0), *const q = keys.query(0);
  float *const update = head.values, *const out = head.reads + width;
  read_state(keys, head, state, next.share(0, 3));
  next = next.part(1, 3, 3);
  Vec products{};
  for (int64_t d = 0; d < keys.stride; d += kLanes) products = fma(load(q + d), load(k + d), products);
  const Vec overlap = splat(reduce_sum(products)), fade = splat(head.per_channel ? 1 : head.decay[0]);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec change = fma(-fade, load(head.reads + i), load(update + i)) * head.beta[0];
    store(update + i, change);
    store(out + i, fma(overlap, change, fade * load(out + i)));
  }
  add_few<1>(keys, head, k, head.decay, state, next);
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
inline void apply_chunk(const KeyChunk& keys, const ValueChunk& head, int64_t count, const Strips<float>& state,
                        Ahead next) {
  const int64_t width = head.width;
  if (!head.per_channel && count > kFewTokens) {
    const auto faded = Strips<float>::packed(head.reads, count);
    Vec fade = splat(1);
    for (int64_t t = count - 1; t >= 0; t--) {
      for (int64_t i = 0; i < width; i += kLanes) store(faded.at(t, i), load(head.values + t * width + i) * fade);
      fade = flushed(fade * head.decay[t]);
    }
    return multiply({keys.size, width, count}, keys.columns, kChunk, faded.from(0), state, fade[0], next);
  }
  float* const whole = head.faded + count * keys.stride;  // the decay of all those tokens
  for (int64_t d = 0; d < keys.stride; d += kLanes) {
    Vec fade = splat(1);
    for (int64_t t = count - 1; t >= 0; t--) {
      store(head.faded + t * keys.stride + d, load(keys.key(t) + d) * fade);
      fade = flushed(fade * (head.per_channel ? load(head.decay + t * keys.stride + d) : splat(head.decay[t])));
    }
    store(whole + d, fade);
  }
  constexpr decltype(&add_few<1>) kAddFew[kFewTokens] = {add_few<1>, add_few<2>, add_few<3>, add_few<4>, add_few<5>};
  if (count <= kFewTokens) return kAddFew[count - 1](keys, head, head.faded, whole, state, next);

  for (int64_t d = 0; d < keys.size; d++) {
    const Vec decay = splat(whole[d]);
    for (int64_t strip = 0; strip < width; strip += kStrip) {
      float* const row = state.at(d, strip);
      HAL_UNROLL for (int i = 0; i < kStrip; i += kLanes) store(row + i, load(row + i) * decay);
    }
  }
  keys.transpose_into(head.faded, count, head.faded_columns);
  const Strips<const float> updates{head.values, width};
  multiply({keys.size, width, count}, head.faded_columns, kChunk, updates, state, 1, next);
}

}  // namespace hal

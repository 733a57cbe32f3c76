// One call of latent attention, as both of its forms see it.
#pragma once

#include "latent_softmax.h"
#include "matmul.h"
#include "paged_rows.h"

namespace hal::latent {

// Mirrored by Latent in _plans.py.
struct Plan {
  RowForm cache;
  Matrix up;  // [heads * (head_dim + value_dim), latent_dim]; null in the bare form, where both are latent_dim
  const float* sinks;
  int64_t heads, latent_dim, rotary_dim, head_dim, value_dim;
  int64_t window, top_k;  // 0 is none; a window excludes top_k and pooled rows
  double scale;
};

struct Call {
  const Plan& plan;
  Batch batch;
  Cache cache;  // k is the latent part, and v the rotary one
  const int32_t* block_table;
  int64_t table_width;
  Heads q;
  const int32_t* indices;
  int64_t indices_stride;
  void* out;
  float* lse;           // or null
  const bool* expands;  // whether each sequence takes the expanded form
  RowPart latent{plan.cache, cache.k, plan.latent_dim}, rotary{plan.cache, cache.v, plan.rotary_dim};
  float scale = float(plan.scale * kLog2E);

  bool is_bare() const { return !plan.up.codes.data; }
  RowTable table(int64_t sequence) const { return {plan.cache, block_table + sequence * table_width}; }

  // The rows that some query among `tokens` of a sequence sees.
  Range seen(const Sequence& sequence, Range tokens) const {
    const int64_t prefix = sequence.keys - sequence.queries;
    const int64_t first = plan.window ? std::max<int64_t>(prefix + tokens.first + 1 - plan.window, 0) : 0;
    return {first, (prefix + tokens.last) / plan.cache.pool_ratio};
  }

  Elements query(int64_t row, int64_t head, int64_t first, int64_t size) const {
    const int64_t dtype = plan.cache.dtype;
    return {head_at(q, dtype, row, head) + first * element_size(dtype), dtype, size};
  }
  TokenRows results() const { return {out, plan.cache.dtype, plan.heads * plan.value_dim}; }
  int64_t first_up_row(int64_t head) const { return head * (plan.head_dim + plan.value_dim); }

  void list(const RowPlace* places, int64_t count, AheadList& to) const {
    const bool is_joined = rotary.at({}) == latent.at({}) + latent.size * element_size(plan.cache.stored);
    RowPart{plan.cache, cache.k, latent.size + (is_joined ? rotary.size : 0)}.list(places, count, to);
    if (!is_joined) rotary.list(places, count, to);
  }

  // Ends a softmax with the head's sink, and returns what its sum of values is to be multiplied by.
  float normalize(int64_t row, int64_t head, float peak, float total, bool writes_lse) const {
    const float sink = plan.sinks ? plan.sinks[head] : -kInf;
    float* const log_sum = lse && writes_lse ? lse + row * plan.heads + head : nullptr;
    if (total == 0) {
      if (log_sum) *log_sum = sink;
      return 0;
    }
    float highest = peak * float(plan.scale), own = 1;
    if (sink != -kInf) {
      const float score = std::exchange(highest, std::max(highest, sink));
      own = exp(splat(score - highest))[0];
      total = total * own + exp(splat(sink - highest))[0];
    }
    if (log_sum) *log_sum = highest + __builtin_logf(total);
    return own / total;
  }

  // From the first query of `sums`, whose values it overwrites. Those of a query that saw no key hold anything.
  void write_result(int64_t row, int64_t head, const Sums& sums) const {
    const float factor = normalize(row, head, *sums.peaks, *sums.totals, true);
    float* const values = sums.values;
    for (int64_t i = 0, width = sums.width; i < width; i += kLanes)
      store(values + i, factor ? load(values + i) * factor : Vec{});
    results().write(row, head * plan.value_dim, plan.value_dim, values);
  }
};

// Each runs the sequences that take its form.
Status run_absorbed(const Call& call, int64_t threads);
Status run_expanded(const Call& call, int64_t threads);

// The most queries that share one expansion of the keys. It bounds a thread's scratch.
constexpr int64_t kMostExpandedQueries = 2048;

}  // namespace hal::latent

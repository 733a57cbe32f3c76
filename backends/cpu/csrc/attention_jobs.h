// One call of attention: its checks, and how its work is cut into jobs.
#pragma once

#include <numeric>

#include "attention_pages.h"

namespace hal::attention {

// Mirrored by Attention in _plans.py.
struct Plan {
  CacheForm cache;
  const float* sinks;
  int64_t heads, causal, window, chunk, top_k, index_span;  // 0 is no window, no chunk, no indices
  double scale, softcap;                                    // 0 is no cap
};

constexpr int64_t kPartKeys = 8 * kTileKeys;
// Up to this many rows read the cache in place; more repay packing it.
constexpr int64_t kFewRows = 24;
// Many rows are cut into blocks no smaller than this. Only such jobs are split by keys, which bounds their memory.
constexpr int64_t kSmallBlockRows = 48;
// With their sums and a packed tile, this many rows fit in L2.
constexpr int64_t kMostRows = 192;

struct Call {
  const Plan& plan;
  Batch batch;
  Cache cache;
  const int32_t* block_table;
  int64_t table_width;
  Heads q;
  Heads indices;  // [tokens, KV heads, top_k] of int32
  void* out;
  float* lse;  // null if it is not wanted
  int64_t group = plan.heads / plan.cache.kv_heads;
  int64_t query_width = round_up(plan.cache.head_dim, kLanes), width = round_up(plan.cache.value_dim, kLanes);
  int64_t run = plan.top_k ? std::gcd(plan.index_span, plan.cache.block_size) : plan.cache.block_size;  // see KeyMap

  // Calls `body(Row{})` with the element type of q and the result, which is the cache's unless that holds codes.
  template <class T, class Body> HAL_INLINE void with_row_type(Body body) const {
    if constexpr (kIsCode<T>) with_float_type(plan.cache.dtype, body);
    else body(T{});
  }

  // The keys that some query among `tokens` of a sequence sees.
  Range seen(const Sequence& sequence, Range tokens) const {
    if (!plan.causal) return {0, sequence.keys};
    const int64_t prefix = sequence.keys - sequence.queries, own = prefix + tokens.first;
    const int64_t first = plan.chunk ? own / plan.chunk * plan.chunk : 0;
    return {plan.window ? std::max(own + 1 - plan.window, first) : first, prefix + tokens.last};
  }

  // A bound on what `choose` returns.
  Range choosable(const Sequence& sequence, int64_t token) const {
    const Range keys = seen(sequence, {token, token + 1});
    return {0, std::min(plan.top_k * plan.index_span, keys.last - keys.first / run * run)};
  }

  // Lists, in order, the runs that a query's indices name and its masks leave. Only the first and the last can be
  // partly hidden, so the keys that it sees are one range of them. `sorted` has room for top_k.
  Range choose(const Sequence& sequence, int64_t token, int64_t head, int32_t* sorted, int32_t* runs) const {
    const Range keys = seen(sequence, {token, token + 1}), whole{keys.first / run * run, keys.last};
    const int64_t span = plan.index_span;
    const int32_t* const given = indices.at<int32_t>(sequence.first_row + token, head);
    auto named = [&](int64_t index) { return whole & Range{index * span, (index + 1) * span}; };
    int32_t* end = std::copy_if(given, given + plan.top_k, sorted, [&](int64_t i) { return named(i).size() > 0; });
    if (!std::is_sorted(sorted, end)) std::sort(sorted, end);
    end = std::unique(sorted, end);
    int64_t count = 0;
    for (const int32_t* index = sorted; index < end; index++)
      for (auto [key, last] = named(*index); key < last; key += run) runs[count++] = int32_t(key);
    if (!count) return {0, 0};
    return {std::max<int64_t>(keys.first - runs[0], 0), (count - 1) * run + std::min(keys.last - runs[count - 1], run)};
  }

  // Calls `body(index, token of the sequence, query head)` for some rows of each of some KV heads.
  template <class Body> HAL_INLINE void for_each_row(Range heads, Range rows, Body body) const {
    for (int64_t head = heads.first, index = 0; head < heads.last; head++) {
      int64_t token = rows.first / group, member = rows.first % group;
      for (int64_t i = 0; i < rows.size(); i++) {
        body(index++, token, head * group + member);
        if (++member == group) member = 0, token++;
      }
    }
  }

  // Blocks that no query sees are neither checked nor read: an engine may have freed them.
  int check() const {
    if (!cache.has_memory(plan.cache) || !block_table || !q.data || !out || (plan.top_k && !indices.data)) return kNoMemory;
    if (const int status = batch.check()) return status;
    const int64_t block_size = plan.cache.block_size;
    for (int64_t i = 0; i < batch.sequences; i++) {
      if (batch[i].is_padding()) continue;
      const Range keys = seen(batch[i], {0, batch[i].queries});
      const int64_t columns = ceil_div(keys.last, block_size);
      if (columns > table_width) return refuse(kTableTooShort, i);
      for (int64_t at = i * table_width + keys.first / block_size; at < i * table_width + columns; at++)
        if (block_table[at] < 0 || block_table[at] >= cache.blocks) return refuse(kBadBlock, at);
    }
    return kOk;
  }
};

// The tiles or parts, by their `size`, that hold some of `keys`.
inline Range units_of(Range keys, int64_t size) { return {keys.first / size, ceil_div(keys.last, size)}; }
inline Range keys_of(Range units, int64_t size) { return {units.first * size, units.last * size}; }

struct Job {
  int64_t sequence;
  Range heads, rows, keys;  // one KV head, or in a token-major cache perhaps all; each has these rows

  int64_t all_rows() const { return heads.size() * rows.size(); }
  Job only(int64_t index) const {
    const int64_t head = heads.first + index / rows.size(), row = rows.first + index % rows.size();
    return {sequence, {head, head + 1}, {row, row + 1}, keys};
  }
  // In multiply-adds of a head, reading a key counting as two rows.
  int64_t work() const { return heads.size() * (rows.size() + 2) * keys.size(); }
};

// Each query has keys of its own, so only the heads that share a KV head make a job together.
template <class Body> void for_each_sparse_job(const Call& call, Body body) {
  const int64_t step = ceil_div(call.group, ceil_div(call.group, kSmallBlockRows));
  for (int64_t i = 0; i < call.batch.sequences; i++) {
    const Sequence sequence = call.batch[i];
    for (int64_t head = 0; !sequence.is_padding() && head < call.plan.cache.kv_heads; head++)
      for (int64_t token = sequence.queries - 1; token >= 0; token--)
        for (int64_t first = token * call.group, end = first + call.group; first < end; first += step)
          body(Job{i, {head, head + 1}, {first, std::min(first + step, end)}, call.choosable(sequence, token)});
  }
}

// Calls `body(job)` for each job: about four a thread, a head's longest first so that threads end together.
template <class Body> void for_each_job(const Call& call, int64_t threads, Body body) {
  if (call.plan.top_k) return for_each_sparse_job(call, body);
  const CacheForm& form = call.plan.cache;
  int64_t tiles = 0;
  for (int64_t i = 0; i < call.batch.sequences; i++)
    if (const Sequence sequence = call.batch[i]; !sequence.is_padding())
      tiles += units_of(call.seen(sequence, {0, sequence.queries}), kTileKeys).size();
  // One job for all heads leaves only sequences and tiles to keep the threads busy.
  const bool joins_heads =
      is_token_major(form, call.cache.k) && is_token_major(form.of_values(), call.cache.v) && tiles > 4 * (threads - 1);
  const int64_t rows_each = call.batch.tokens * call.plan.heads / (threads == 1 ? 1 : 4 * threads);
  const int64_t most_rows = std::clamp(round_up(rows_each, kTileRows), kSmallBlockRows, kMostRows);
  // Threads that would have no tile take some of a tile's few rows, though each then reads it.
  const int64_t threads_a_tile = std::max<int64_t>(threads / std::max<int64_t>(tiles * form.kv_heads, 1), 1);

  for (int64_t i = 0; i < call.batch.sequences; i++) {
    const Sequence sequence = call.batch[i];
    if (sequence.is_padding()) continue;
    const int64_t count = sequence.queries * call.group;
    if (joins_heads && count <= kFewRows && count * form.kv_heads <= kMostRows) {
      body(Job{i, {0, form.kv_heads}, {0, count}, call.seen(sequence, {0, sequence.queries})});
      continue;
    }
    const int64_t step = count <= kFewRows ? std::max<int64_t>(ceil_div(count, threads_a_tile), 4)
                                           : round_up(ceil_div(count, ceil_div(count, most_rows)), kTileRows);
    for (int64_t head = 0; head < form.kv_heads; head++)
      for (int64_t first = (count - 1) / step * step; first >= 0; first -= step) {
        const Range rows{first, std::min(first + step, count)};
        const Range tokens{rows.first / call.group, ceil_div(rows.last, call.group)};
        body(Job{i, {head, head + 1}, rows, call.seen(sequence, tokens)});
      }
  }
}

// A job with the way that it is shared out. Each tile or each part of a split job keeps its own softmax.
struct Split {
  Job job;
  int64_t pieces, unit_keys;
  float* partials = nullptr;  // [unit, row]

  Range units() const { return units_of(job.keys, unit_keys); }
  Range piece(int64_t index) const {
    auto cut = [&](int64_t i) { return units().first + units().size() * i / pieces; };
    return {cut(index), cut(index + 1)};
  }
  int64_t partial_rows() const { return pieces > 1 ? units().size() * job.all_rows() : 0; }
  Softmax softmax(int64_t unit, int64_t width) const {
    return Softmax(partials, width).from((unit - units().first) * job.all_rows());
  }
};

// Cuts a job that is more than half of a thread's share of `work`: between parts if it has plenty, or else tiles.
inline Split split(const Job& job, double work, int64_t threads) {
  if (threads == 1 || job.rows.size() > kSmallBlockRows) return {job, 1, kPartKeys};
  const int64_t wanted = std::max<int64_t>(2 * threads * (job.work() / work) + 0.9, 1);
  const int64_t unit_keys = job.keys.size() >= 4 * wanted * kPartKeys ? kPartKeys : kTileKeys;
  return {job, std::min(wanted, units_of(job.keys, unit_keys).size()), unit_keys};
}

}  // namespace hal::attention

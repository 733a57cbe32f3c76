// What a call of the delta net or of Mamba-2 works on, and how it is cut into tasks.
//
// A task is one key head of one sequence, with its value heads. If that leaves threads idle, a task takes fewer value
// heads, or some columns of one: the rule never mixes columns, so only the keys and queries are computed again.
#pragma once

#include "batch.h"
#include "recurrent_rule.h"
#include "token_rows.h"

namespace hal {

// Mirrored by Recurrent in _plans.py.
struct Recurrent {
  const float *taps, *conv_bias;  // [conv_size, channels]; [channels] or null
  const float *rates, *dt_bias;   // a rate is -exp(a_log)
  const float* skip;              // null, except in Mamba-2
  int64_t dtype, state_dtype, key_heads, value_heads, key_dim, value_dim, conv_size, max_drafts;
  int64_t decays;                                     // for each value head: 1, or key_dim
  int64_t query_channel, key_channel, value_channel;  // where each starts in the convolution
  double decay_bound;                                 // or 0

  bool is_delta_net() const { return !skip; }
  int64_t group() const { return value_heads / key_heads; }
  int64_t channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
};

// The tensors of a hal.RecurrentState.
struct States {
  const Recurrent& plan;
  void *conv, *recurrent, *draft_inputs;
  float* draft_updates;

  bool has_memory() const {
    return recurrent && (conv || plan.conv_size == 1) && (!plan.max_drafts || (draft_inputs && draft_updates));
  }
  TokenRows history(int64_t slot) const {
    return TokenRows{conv, plan.dtype, plan.channels()}.from(slot * (plan.conv_size - 1));
  }
  TokenRows drafted(int64_t slot) const {
    return TokenRows{draft_inputs, plan.dtype, plan.channels()}.from(slot * plan.max_drafts);
  }
  TokenRows matrix(int64_t slot, int64_t head, int64_t column) const {
    return TokenRows{recurrent, plan.state_dtype, plan.value_dim}.from((slot * plan.value_heads + head) * plan.key_dim,
                                                                       column);
  }

  // The matrix after `head`'s, if the share takes whole rows: its thread usually comes to that one next.
  Ahead after(int64_t slot, int64_t head, int64_t columns, AheadList& list) const {
    const int64_t bytes = plan.key_dim * plan.value_dim * element_size(plan.state_dtype);
    if (columns == plan.value_dim && head + 1 < plan.value_heads) list.add(matrix(slot, head + 1, 0).data, bytes);
    return list.take();
  }

  // A draft's row of `draft_updates` holds its keys, its updates and its log decays.
  float* draft_key(int64_t slot, int64_t draft, int64_t key_head) const {
    const int64_t width = plan.key_heads * plan.key_dim + plan.value_heads * (plan.value_dim + plan.decays);
    return draft_updates + (slot * plan.max_drafts + draft) * width + key_head * plan.key_dim;
  }
  float* draft_update(int64_t slot, int64_t draft, int64_t head) const {
    return draft_key(slot, draft, plan.key_heads) + head * plan.value_dim;
  }
  float* draft_log_decay(int64_t slot, int64_t draft, int64_t head) const {
    return draft_update(slot, draft, plan.value_heads) + head * plan.decays;
  }
};

// The sequences that have tokens and a state. Each must have a slot of its own.
class ActiveSequences {
 public:
  ActiveSequences(const Batch& batch, const int32_t* state_slots)
      : batch_(batch), state_slots_(state_slots), order_(batch.sequences) {}

  int find(int64_t slots) {
    if (!state_slots_) return kNoMemory;
    if (const int status = batch_.check()) return status;
    if (!order_) return kOutOfMemory;
    for (int64_t i = 0; i < batch_.sequences; i++) {
      if (!holds(i)) continue;
      if (state_slots_[i] >= slots) return refuse(kBadStateSlot, i);
      order_[count_++] = i;
    }
    std::sort(+order_, order_ + count_, [&](int64_t i, int64_t j) { return state_slots_[i] < state_slots_[j]; });
    for (int64_t i = 1; i < count_; i++)
      if (state_slots_[order_[i]] == state_slots_[order_[i - 1]]) return refuse(kSharedStateSlot, order_[i]);
    return kOk;
  }

  bool holds(int64_t sequence) const { return !batch_[sequence].is_padding() && state_slots_[sequence] >= 0; }
  int64_t count() const { return count_; }
  int64_t operator[](int64_t i) const { return order_[i]; }

 private:
  const Batch& batch_;
  const int32_t* const state_slots_;
  const Scratch<int64_t> order_;
  int64_t count_ = 0;
};

constexpr int64_t kWorkWorthThreads = 1 << 15;  // state elements times tokens
constexpr int64_t kKeyColumns = 16;  // a task's keys and queries cost about as much as this many columns of a state

// What a task takes of one key head's work: some of its value heads, and the same columns of each.
struct Share {
  int64_t key_head, first_head, heads, first_column, columns;
};

// How each key head is cut into shares.
struct Cut {
  int64_t heads, columns;  // in a share

  int64_t shares(const Recurrent& plan) const { return plan.group() / heads * ceil_div(plan.value_dim, columns); }
  Share share(const Recurrent& plan, int64_t key_head, int64_t index) const {
    const int64_t across = ceil_div(plan.value_dim, columns), first = index % across * columns;
    const int64_t first_head = key_head * plan.group() + index / across * heads;
    return {key_head, first_head, heads, first, std::min(columns, plan.value_dim - first)};
  }
};

// The cut under which the threads end soonest. `key_heads` counts those of all sequences, as if their tokens were in
// sequences as long as the longest. Columns come in multiples of `fewest`.
inline Cut choose_cut(const Recurrent& plan, int64_t key_heads, int64_t fewest, int64_t threads) {
  constexpr int64_t kMostElements = 1 << 16;  // a prefill goes through a share's states again for each chunk, in L2
  auto time = [&](const Cut& cut) {
    return ceil_div(key_heads * cut.shares(plan), threads) * (cut.heads * cut.columns + kKeyColumns);
  };
  Cut best{1, plan.value_dim};
  for (Cut cut{2, plan.value_dim}; cut.heads <= plan.group(); cut.heads++) {
    const bool fits = cut.heads * plan.key_dim * plan.value_dim <= kMostElements;
    if (fits && plan.group() % cut.heads == 0 && time(cut) <= time(best)) best = cut;
  }
  for (Cut cut{1, plan.value_dim}; cut.columns > fewest;) {
    cut.columns = round_up(ceil_div(cut.columns, 2), fewest);
    if (time(cut) < time(best)) best = cut;
  }
  return best;
}

// Like `parallel_for`. Where there are enough tasks, a thread takes a run of them, so it can fetch states ahead.
// A few short tasks are dealt out at once: a commit then finds each state in the cache of the core that verified it.
template <class Body> inline void for_each_share(int64_t threads, int64_t tasks, bool are_short, Body body) {
  const int64_t run = std::clamp<int64_t>(are_short ? ceil_div(tasks, threads) : tasks / (4 * threads), 1, 16);
  parallel_for(threads, ceil_div(tasks, run), [&](int64_t first, int64_t thread) {
    for (int64_t task = first * run; task < std::min(tasks, (first + 1) * run); task++) body(task, thread);
  });
}

// Where one thread keeps what, in floats, for chunks of up to `tokens`.
struct Workspace {
  int64_t inputs, rows, columns, overlaps, faded, faded_columns, log_decays, decays, values, reads, states, size = 0;

  Workspace(const Recurrent& plan, const Cut& cut, int64_t tokens) {
    auto take = [&](int64_t count) { return std::exchange(size, size + round_up(count, 16)); };
    const int64_t keys = round_up(plan.key_dim, kLanes), width = round_up(cut.columns, kStrip);
    inputs = take((plan.conv_size - 1 + tokens) * std::max(keys, width));
    rows = take(2 * tokens * keys);
    columns = take(keys * kChunk);
    overlaps = take(2 * tokens * kChunk);
    faded = take(2 * tokens * keys);
    faded_columns = take(keys * kChunk);
    log_decays = take(std::max(tokens * keys, kChunk));
    decays = take(std::max(tokens * keys, kChunk));
    values = take(tokens * width);
    reads = take(2 * tokens * width);
    states = take(cut.heads * plan.key_dim * width);
  }

  KeyChunk key_chunk(float* memory, const Recurrent& plan, int64_t tokens) const {
    return {tokens, plan.key_dim, round_up(plan.key_dim, kLanes), memory + rows, memory + columns, memory + overlaps};
  }
  ValueChunk value_chunk(float* memory, const Recurrent& plan, int64_t width) const {
    return {width,         plan.decays > 1, plan.is_delta_net(), memory + values,       memory + reads,
            memory + log_decays, memory + decays, memory + faded,      memory + faded_columns};
  }
};

// Rows of `size` elements to rows of `width` floats, padded with zeros, and back.
inline void read_rows(const TokenRows& from, int64_t rows, int64_t size, int64_t width, const Strips<float> to) {
  with_float_type(from.dtype, [&](auto type) {
    for (int64_t row = 0; row < rows; row++) {
      const auto* const source = static_cast<const decltype(type)*>(from.data) + row * from.stride;
      for (int64_t i = 0; i < width; i += kLanes) store(to.at(row, i), i < size ? load(source + i, size - i) : Vec{});
    }
  });
}
inline void write_rows(const Strips<float> from, int64_t rows, int64_t size, const TokenRows& to) {
  with_float_type(to.dtype, [&](auto type) {
    for (int64_t row = 0; row < rows; row++) {
      auto* const target = static_cast<decltype(type)*>(to.data) + row * to.stride;
      for (int64_t i = 0; i < size; i += kLanes) store(target + i, load(from.at(row, i)), size - i);
    }
  });
}

// One head's columns of a state, as float32 rows of `width`: in the pool itself where that is their form there.
class OpenState {
 public:
  OpenState(const TokenRows& pool, int64_t rows, int64_t columns, int64_t width, float* scratch, bool may_be_in_place)
      : pool_(pool), rows_(rows), columns_(columns), width_(width),
        is_in_place_(may_be_in_place && pool.dtype == kFloat32 && width == columns),
        matrix(is_in_place_ ? Strips<float>{static_cast<float*>(pool.data), pool.stride}
               : width % kStrip ? Strips<float>{scratch, width}
                                : Strips<float>::packed(scratch, rows)) {}

  void read(bool is_new) const {
    if (is_new || !is_in_place_) read_rows(pool_, rows_, is_new ? 0 : columns_, width_, matrix);
  }
  void write() const {
    if (!is_in_place_) write_to(pool_);
  }
  void write_to(const TokenRows& other) const { write_rows(matrix, rows_, columns_, other); }

 private:
  const TokenRows pool_;
  const int64_t rows_, columns_, width_;
  const bool is_in_place_;

 public:
  const Strips<float> matrix;
};

}  // namespace hal

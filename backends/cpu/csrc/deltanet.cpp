// The gated delta net: convolution, gates and rule in one pass.
//
// A task is one key head of one sequence, with its value heads. If that leaves threads idle, a task takes one value
// head, or some columns of one: the rule never mixes columns, so only the keys and queries are computed again.
#include <new>

#include "batch.h"
#include "deltanet_rule.h"
#include "token_rows.h"
#include "vec_math.h"

namespace hal {

// Mirrored by DeltaNet in _plans.py.
struct DeltaNet {
  const float* taps;  // [conv_size, channels]
  const float *rates, *dt_bias;  // a rate is -exp(a_log)
  int64_t dtype, state_dtype, key_heads, value_heads, key_dim, value_dim, conv_size;
};

namespace {

constexpr int64_t kWorkWorthThreads = 1 << 15;  // state elements times tokens
constexpr int64_t kKeyColumns = 16;  // a task's keys and queries cost about as much as this many columns of a state

struct Call {
  const DeltaNet& plan;
  TokenRows qkv, a, b, out;
  void *conv, *recurrent;
  int64_t group = plan.value_heads / plan.key_heads, key_channels = plan.key_heads * plan.key_dim;
  int64_t channels = 2 * key_channels + plan.value_heads * plan.value_dim;
};

// What a task takes of one key head's work: some of its value heads, and the same columns of each.
struct Share {
  int64_t key_head, first_member, members, first_column, columns;
};

// How each key head is cut into shares.
struct Cut {
  int64_t members, columns;  // in a share

  int64_t shares(const Call& call) const { return call.group / members * ceil_div(call.plan.value_dim, columns); }
  Share share(const Call& call, int64_t key_head, int64_t index) const {
    const int64_t across = ceil_div(call.plan.value_dim, columns), first = index % across * columns;
    return {key_head, index / across * members, members, first, std::min(columns, call.plan.value_dim - first)};
  }
};

// The cut under which the threads end soonest. `key_heads` counts those of all sequences, as if their tokens were in
// sequences as long as the longest. Columns come in multiples of `fewest`.
Cut choose_cut(const Call& call, int64_t key_heads, int64_t fewest, int64_t threads) {
  auto time = [&](const Cut& cut) {
    return ceil_div(key_heads * cut.shares(call), threads) * (cut.members * cut.columns + kKeyColumns);
  };
  Cut best{call.group, call.plan.value_dim};
  for (Cut cut{1, best.columns};; cut.columns = round_up(ceil_div(cut.columns, 2), fewest)) {
    if (time(cut) < time(best)) best = cut;
    if (cut.columns <= fewest) return best;
  }
}

// Where one thread keeps what, in floats.
struct Workspace {
  int64_t inputs, rows, columns, overlaps, values, reads, states, size = 0;

  Workspace(const Call& call, int64_t tokens) {
    auto take = [&](int64_t count) { return std::exchange(size, size + round_up(count, 16)); };
    const int64_t keys = round_up(call.plan.key_dim, kLanes), width = round_up(call.plan.value_dim, kStrip);
    inputs = take((call.plan.conv_size - 1 + tokens) * std::max(keys, width));
    rows = take(2 * tokens * keys);
    columns = take(keys * kChunk);
    overlaps = take(2 * tokens * kChunk);
    values = take(tokens * width);
    reads = take(2 * tokens * width);
    states = take(call.group * call.plan.key_dim * width);
  }
};

// Rows of `size` elements to rows of `width` floats, padded with zeros, and back.
void read_rows(const TokenRows& from, int64_t rows, int64_t size, int64_t width, const Strips<float> to) {
  with_float_type(from.dtype, [&](auto type) {
    for (int64_t row = 0; row < rows; row++) {
      const auto* const source = static_cast<const decltype(type)*>(from.data) + row * from.stride;
      for (int64_t i = 0; i < width; i += kLanes) store(to.at(row, i), i < size ? load(source + i, size - i) : Vec{});
    }
  });
}
void write_rows(const Strips<float> from, int64_t rows, int64_t size, const TokenRows& to) {
  with_float_type(to.dtype, [&](auto type) {
    for (int64_t row = 0; row < rows; row++) {
      auto* const target = static_cast<decltype(type)*>(to.data) + row * to.stride;
      for (int64_t i = 0; i < size; i += kLanes) store(target + i, load(from.at(row, i)), size - i);
    }
  });
}

TokenRows part_of(const TokenRows& rows, int64_t row, int64_t column) {
  return {rows.at(row, column), rows.dtype, rows.stride};
}

class Worker {
 public:
  Worker(const Call& call, const Sequence& sequence, int64_t slot, const Share& share, float* memory,
         const Workspace& at)
      : call_(call), plan_(call.plan), sequence_(sequence), slot_(slot), share_(share), memory_(memory), at_(at),
        is_new_(sequence.queries == sequence.keys), past_(plan_.conv_size - 1),
        history_(TokenRows{call.conv, plan_.dtype, call.channels}.from(slot * past_)) {}

  void run() const {
    count_work(sequence_.queries * (share_.members * share_.columns + kKeyColumns));
    if (sequence_.queries == 1) decode();
    else prefill();
    for (int64_t member = 0; member < share_.members; member++) keep_history(value_channel(member), share_.columns);
  }

  // Every share of the key head reads this history, so it is for the last one to end.
  void keep_key_history() const {
    keep_history(share_.key_head * plan_.key_dim, plan_.key_dim);
    keep_history(call_.key_channels + share_.key_head * plan_.key_dim, plan_.key_dim);
  }

 private:
  int64_t value_head(int64_t member) const { return share_.key_head * call_.group + share_.first_member + member; }
  int64_t out_column(int64_t member) const { return value_head(member) * plan_.value_dim + share_.first_column; }
  int64_t value_channel(int64_t member) const { return 2 * call_.key_channels + out_column(member); }
  TokenRows stored(int64_t member) const {
    return part_of({call_.recurrent, plan_.state_dtype, plan_.value_dim},
                   (slot_ * plan_.value_heads + value_head(member)) * plan_.key_dim, share_.first_column);
  }

  void decode() const {
    const int64_t width = round_up(share_.columns, kLanes);
    const bool in_place = plan_.state_dtype == kFloat32 && width == share_.columns;
    const KeyChunk keys = key_chunk({0, 1});
    AheadList list;
    for (int64_t member = 0; member < share_.members; member++) {
      const TokenRows pool = stored(member);
      const Strips<float> state = in_place ? Strips<float>{static_cast<float*>(pool.data), pool.stride}
                                           : Strips<float>{memory_ + at_.states, width};
      if (is_new_ || !in_place) read_state(member, width, state);
      const ValueChunk head = value_chunk(member, {0, 1}, width);
      if (member + 1 < share_.members)
        list.add(stored(member + 1).data, plan_.key_dim * plan_.value_dim * element_size(plan_.state_dtype));
      run_step(keys, head, state, list.take());
      write_outputs(member, {0, 1}, head);
      if (!in_place) write_rows(state, plan_.key_dim, share_.columns, pool);
    }
  }

  void prefill() const {
    const int64_t width = round_up(share_.columns, kStrip);
    auto state = [&](int64_t member) {
      return Strips<float>::packed(memory_ + at_.states + member * plan_.key_dim * width, plan_.key_dim);
    };
    for (int64_t member = 0; member < share_.members; member++) read_state(member, width, state(member));
    for (int64_t first = 0; first < sequence_.queries; first += kChunk) {
      const Tokens tokens{first, std::min(kChunk, sequence_.queries - first)};
      const KeyChunk keys = key_chunk(tokens);
      keys.find_overlaps();
      for (int64_t member = 0; member < share_.members; member++) {
        const ValueChunk head = value_chunk(member, tokens, width);
        run_chunk(keys, head, state(member));
        write_outputs(member, tokens, head);
      }
    }
    for (int64_t member = 0; member < share_.members; member++)
      write_rows(state(member), plan_.key_dim, share_.columns, stored(member));
  }

  struct Tokens {
    int64_t first, count;  // within the sequence's new tokens
  };

  void read_state(int64_t member, int64_t width, const Strips<float>& to) const {
    read_rows(stored(member), plan_.key_dim, is_new_ ? 0 : share_.columns, width, to);  // the rest is zeros
  }

  // The convolution's inputs at `size` channels for `tokens`, which may start before the first new one.
  void read_inputs(Tokens tokens, int64_t channel, int64_t size, int64_t width, float* to) const {
    const int64_t old = std::clamp<int64_t>(-tokens.first, 0, tokens.count);
    if (is_new_) std::memset(to, 0, old * width * sizeof(float));
    else if (old) read_rows(part_of(history_, past_ + tokens.first, channel), old, size, width, {to, width});
    read_rows(part_of(call_.qkv, sequence_.first_row + tokens.first + old, channel), tokens.count - old, size, width,
              {to + old * width, width});
  }

  void convolve(Tokens tokens, int64_t channel, int64_t size, int64_t width, float* out) const {
    float* const inputs = memory_ + at_.inputs;
    read_inputs({tokens.first - past_, tokens.count + past_}, channel, size, width, inputs);
    const int64_t taps = plan_.conv_size, channels = call_.channels;
    for (int64_t i = 0; i < width; i += kLanes) {
      auto weight = [&](int64_t tap) {
        return i < size ? load(plan_.taps + tap * channels + channel + i, size - i) : Vec{};
      };
      const float* in = inputs + i;
      if (taps == 4) {  // as in every model so far: weights and window stay in registers
        const Vec w0 = weight(0), w1 = weight(1), w2 = weight(2), w3 = weight(3);
        Vec x0 = load(in), x1 = load(in + width), x2 = load(in + 2 * width);
        for (int64_t t = 0; t < tokens.count; t++) {
          const Vec x3 = load(in + (t + 3) * width);
          store(out + t * width + i, fma(w3, x3, fma(w2, x2, fma(w1, x1, w0 * x0))));
          x0 = x1, x1 = x2, x2 = x3;
        }
        continue;
      }
      for (int64_t t = 0; t < tokens.count; t++) {
        Vec sum{};
        for (int64_t tap = 0; tap < taps; tap++) sum = fma(weight(tap), load(in + (t + tap) * width), sum);
        store(out + t * width + i, sum);
      }
    }
    for (int64_t t = 0; t < tokens.count; t++) {
      // Rows lie too far apart for the processor to guess the next chunk's.
      if (const int64_t later = tokens.first + kChunk + t; later < sequence_.queries)
        prefetch(call_.qkv.at(sequence_.first_row + later, channel), size * element_size(plan_.dtype));
      for (int64_t i = t * width; i < (t + 1) * width; i += kLanes) store(out + i, silu(load(out + i)));
    }
  }

  KeyChunk key_chunk(Tokens tokens) const {
    const int64_t size = plan_.key_dim, stride = round_up(size, kLanes);
    float* const rows = memory_ + at_.rows;
    convolve(tokens, call_.key_channels + share_.key_head * size, size, stride, rows);
    convolve(tokens, share_.key_head * size, size, stride, rows + tokens.count * stride);
    for (int64_t row = 0; row < 2 * tokens.count; row++) {
      float* const x = rows + row * stride;
      Vec even{}, odd{};
      for (int64_t i = 0; i < stride; i += kLanes) even = std::exchange(odd, fma(load(x + i), load(x + i), even));
      const float factor = 1 / __builtin_sqrtf((reduce_sum(even + odd) + 1e-6f) * (row < tokens.count ? 1 : size));
      for (int64_t i = 0; i < stride; i += kLanes) store(x + i, load(x + i) * factor);
    }
    return {tokens.count, size, stride, rows, memory_ + at_.columns, memory_ + at_.overlaps};
  }

  ValueChunk value_chunk(int64_t member, Tokens tokens, int64_t width) const {
    ValueChunk chunk{width, memory_ + at_.values, memory_ + at_.reads, {}, {}};
    convolve(tokens, value_channel(member), share_.columns, width, chunk.values);
    const int64_t head = value_head(member);
    read_gates(call_.a, tokens, head, chunk.decay);
    read_gates(call_.b, tokens, head, chunk.beta);
    for (int64_t t = 0; t < tokens.count; t += kLanes) {
      const Vec x = load(chunk.decay + t) + plan_.dt_bias[head];
      store(chunk.decay + t, exp(softplus(x) * plan_.rates[head]));
      store(chunk.beta + t, sigmoid(load(chunk.beta + t)));
    }
    return chunk;
  }

  // max(x, 0) + log(1 + e) for e = exp(-|x|), the logarithm as 2 atanh(e / (2 + e)), which stays exact for tiny e.
  static Vec softplus(Vec x) {
    const Vec e = exp(-abs(x)), z = e / (2.0f + e), square = z * z;
    Vec series{};
    for (int power = 15; power > 0; power -= 2) series = fma(series, square, splat(2.0f / power));
    return fma(series, z, max(Vec{}, x));
  }

  void read_gates(const TokenRows& gates, Tokens tokens, int64_t head, float* to) const {
    with_float_type(gates.dtype, [&](auto type) {
      decltype(type) column[kChunk] = {};
      const auto* const first = static_cast<const decltype(type)*>(gates.at(sequence_.first_row + tokens.first, head));
      for (int64_t t = 0; t < tokens.count; t++) column[t] = first[t * gates.stride];
      for (int64_t t = 0; t < kChunk; t += kLanes) store(to + t, load(column + t));
    });
  }

  void write_outputs(int64_t member, Tokens tokens, const ValueChunk& head) const {
    write_rows({head.reads + tokens.count * head.width, head.width}, tokens.count, share_.columns,
               part_of(call_.out, sequence_.first_row + tokens.first, out_column(member)));
  }

  // Moves the latest inputs of these channels into the convolution's state.
  void keep_history(int64_t channel, int64_t size) const {
    const int64_t bytes = size * element_size(plan_.dtype);
    for (int64_t row = 0; row < past_; row++) {
      const int64_t token = sequence_.queries - past_ + row;
      void* const to = history_.at(row, channel);
      if (token >= 0) std::memmove(to, call_.qkv.at(sequence_.first_row + token, channel), bytes);
      else if (is_new_) std::memset(to, 0, bytes);
      else std::memcpy(to, history_.at(past_ + token, channel), bytes);
    }
  }

  const Call& call_;
  const DeltaNet& plan_;
  const Sequence sequence_;
  const int64_t slot_;
  const Share share_;
  float* const memory_;
  const Workspace& at_;
  const bool is_new_;
  const int64_t past_;
  const TokenRows history_;
};

}  // namespace

HAL_EXPORT int hal_deltanet(const DeltaNet* plan, int64_t tokens, void* qkv, int64_t qkv_stride, void* a,
                            int64_t a_dtype, int64_t a_stride, void* b, int64_t b_dtype, int64_t b_stride, void* conv,
                            void* recurrent, int64_t slots, int64_t sequences, const int32_t* query_start,
                            const int32_t* kv_lens, const int32_t* state_slots, void* out, int64_t threads) {
  const Batch batch{query_start, kv_lens, sequences, tokens};
  if ((!conv && plan->conv_size > 1) || !recurrent || !state_slots || !out) return kNoMemory;
  if (const int status = batch.check()) return status;
  auto is_run = [&](int64_t i) { return !batch[i].is_padding() && state_slots[i] >= 0; };

  const Scratch<int64_t> order(sequences);
  if (!order) return kOutOfMemory;
  int64_t count = 0, longest = 1, run_tokens = 0;
  for (int64_t i = 0; i < sequences; i++) {
    if (!is_run(i)) continue;
    if (state_slots[i] >= slots) return refuse(kBadStateSlot, i);
    order[count++] = i;
    longest = std::max(longest, batch[i].queries);
    run_tokens += batch[i].queries;
  }
  std::sort(+order, order + count, [&](int64_t i, int64_t j) { return state_slots[i] < state_slots[j]; });
  for (int64_t i = 1; i < count; i++)
    if (state_slots[order[i]] == state_slots[order[i - 1]]) return refuse(kSharedStateSlot, order[i]);

  const int64_t out_width = plan->value_heads * plan->value_dim;
  const Call call{*plan, {qkv, plan->dtype, qkv_stride}, {a, a_dtype, a_stride}, {b, b_dtype, b_stride},
                  {out, plan->dtype, out_width}, conv, recurrent};
  if (tokens * out_width * plan->key_dim < kWorkWorthThreads) threads = 1;
  const Workspace workspace(call, std::min(longest, kChunk));
  const Scratch<float> memory(threads * workspace.size);
  const int64_t key_heads = count * plan->key_heads;
  const Scratch<std::atomic<int64_t>> shares_done(key_heads);
  if (!memory || !shares_done) return kOutOfMemory;
  for (int64_t i = 0; i < key_heads; i++) new (shares_done + i) std::atomic<int64_t>(0);
  batch.clear_other_rows(out, out_width * element_size(plan->dtype), is_run);

  // A step's columns fill cache lines, so that no two threads write to one, and a chunk's fill strips.
  const int64_t fewest_columns = longest == 1 ? 16 : std::max(kStrip, 16);
  const Cut cut = choose_cut(call, run_tokens * plan->key_heads / longest, fewest_columns, threads);
  const int64_t shares = cut.shares(call);
  parallel_for(threads, key_heads * shares, [&](int64_t task, int64_t thread) {
    const int64_t head = task / shares, i = order[head / plan->key_heads];
    const Share share = cut.share(call, head % plan->key_heads, task % shares);
    const Worker worker(call, batch[i], state_slots[i], share, memory + thread * workspace.size, workspace);
    worker.run();
    if (++shares_done[head] == shares) worker.keep_key_history();
  });
  return kOk;
}

}  // namespace hal

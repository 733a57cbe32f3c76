// The delta net and Mamba-2: convolution, gates and rule in one pass.
#include <new>

#include "recurrent_convolution.h"

namespace hal {
namespace {

struct Call {
  const Recurrent& plan;
  TokenRows inputs, a, b, out;  // Mamba-2's dt is `a`
  States states;
};

// One sequence of a call. Its first `settled` new tokens reach its state, and the rest are drafts.
struct Job {
  Sequence sequence;
  int64_t slot, settled;
  int64_t saved = 0, save_slot = 0;  // if not 0, the state after so many new tokens also goes to that slot
};

// max(x, 0) + log(1 + e) for e = exp(-|x|), the logarithm as 2 atanh(e / (2 + e)), which stays exact for tiny e.
HAL_INLINE Vec softplus(Vec x) {
  const Vec e = exp(-abs(x)), z = e / (2.0f + e), square = z * z;
  Vec series{};
  for (int power = 15; power > 0; power -= 2) series = fma(series, square, splat(2.0f / power));
  return fma(series, z, max(Vec{}, x));
}

class Worker {
 public:
  Worker(const Call& call, const Job& job, const Share& share, float* memory, const Workspace& at)
      : call_(call), plan_(call.plan), states_(call.states), job_(job), share_(share), memory_(memory), at_(at),
        first_row_(job.sequence.first_row), tokens_(job.sequence.queries), is_new_(tokens_ == job.sequence.keys),
        last_head_(share.first_head + share.heads),
        convolution_(plan_, call.inputs.from(first_row_), tokens_, states_.history(job.slot), is_new_,
                     memory + at.inputs) {}

  void run() const {
    count_work(tokens_ * (share_.heads * share_.columns + kKeyColumns));
    if (tokens_ == 1 && job_.settled == 1) decode();
    else if (tokens_ <= kChunk && !job_.saved) run_one_chunk();
    else prefill();
    for (int64_t head = share_.first_head; head < last_head_; head++)
      keep_inputs(plan_.value_channel + column(head), share_.columns);
  }

  // Every share of the key head reads this history, so it is for the last one to end.
  void keep_key_inputs() const {
    keep_inputs(plan_.query_channel + share_.key_head * plan_.key_dim, plan_.key_dim);
    keep_inputs(plan_.key_channel + share_.key_head * plan_.key_dim, plan_.key_dim);
  }

 private:
  int64_t column(int64_t head) const { return head * plan_.value_dim + share_.first_column; }
  TokenRows stored(int64_t slot, int64_t head) const { return states_.matrix(slot, head, share_.first_column); }
  OpenState open(int64_t head, int64_t width, int64_t place, bool may_be_in_place) const {
    float* const scratch = memory_ + at_.states + place * plan_.key_dim * width;
    return {stored(job_.slot, head), plan_.key_dim, share_.columns, width, scratch, may_be_in_place};
  }

  void decode() const {
    const int64_t width = round_up(share_.columns, kLanes);
    const KeyChunk keys = key_chunk({0, 1});
    AheadList list;
    for (int64_t head = share_.first_head; head < last_head_; head++) {
      const OpenState state = open(head, width, 0, true);
      state.read(is_new_);
      const ValueChunk values = value_chunk(head, {0, 1}, width);
      if (!values.corrects) run_uncorrected_step(keys, values, state.matrix);
      else run_step(keys, values, state.matrix, states_.after(job_.slot, head, share_.columns, list));
      write_outputs(head, {0, 1}, values);
      state.write();
      if (job_.saved) state.write_to(stored(job_.save_slot, head));
    }
  }

  // As when drafts are verified: each state is met once, so it stays where it is.
  void run_one_chunk() const {
    const int64_t width = round_up(share_.columns, kStrip);
    const KeyChunk keys = key_chunk({0, tokens_});
    keys.prepare(plan_.decays > 1);
    AheadList list;
    for (int64_t head = share_.first_head; head < last_head_; head++) {
      const OpenState state = open(head, width, 0, true);
      state.read(is_new_);
      run_head(head, {0, tokens_}, job_.settled, keys, state, states_.after(job_.slot, head, share_.columns, list));
      state.write();
    }
  }

  void prefill() const {
    const int64_t width = round_up(share_.columns, kStrip);
    auto state = [&](int64_t head) { return open(head, width, head - share_.first_head, false); };
    auto reach = [&](int64_t tokens) {
      for (int64_t head = share_.first_head; head < last_head_; head++) {
        if (tokens && tokens == job_.saved) state(head).write_to(stored(job_.save_slot, head));
        if (tokens == job_.settled) state(head).write();
      }
    };
    for (int64_t head = share_.first_head; head < last_head_; head++) state(head).read(is_new_);
    reach(0);
    for (Tokens tokens{0, 0}; (tokens.first += tokens.count) < tokens_;) {
      // A chunk ends where a state is wanted.
      const int64_t done = tokens.first;
      const int64_t stop = done < job_.saved ? job_.saved : done < job_.settled ? job_.settled : tokens_;
      tokens.count = std::min(kChunk, stop - tokens.first);
      const KeyChunk keys = key_chunk(tokens);
      keys.prepare(plan_.decays > 1);
      for (int64_t head = share_.first_head; head < last_head_; head++)
        run_head(head, tokens, tokens.count, keys, state(head), {});
      reach(tokens.first + tokens.count);
    }
  }

  // Gives all the tokens their outputs, and moves the state on by the first `applied`.
  void run_head(int64_t head, Tokens tokens, int64_t applied, const KeyChunk& keys, const OpenState& state,
                Ahead next) const {
    const ValueChunk values = value_chunk(head, tokens, round_up(share_.columns, kStrip));
    solve_chunk(keys, values, state.matrix, next.part(0, applied ? 3 : 4, 4));
    write_outputs(head, tokens, values);
    keep_drafts(head, tokens, keys, values);
    if (applied) apply_chunk(keys, values, applied, state.matrix, next.share(3, 4));
  }

  KeyChunk key_chunk(Tokens tokens) const {
    const KeyChunk keys = at_.key_chunk(memory_, plan_, tokens.count);
    const int64_t size = keys.size, stride = keys.stride;
    convolution_.run(tokens, plan_.key_channel + share_.key_head * size, size, stride, keys.key(0));
    convolution_.run(tokens, plan_.query_channel + share_.key_head * size, size, stride, keys.query(0));
    for (int64_t row = 0; plan_.is_delta_net() && row < 2 * tokens.count; row++) {
      float* const x = keys.rows + row * stride;
      Vec even{}, odd{};
      for (int64_t i = 0; i < stride; i += kLanes) even = std::exchange(odd, fma(load(x + i), load(x + i), even));
      const float factor = 1 / __builtin_sqrtf((reduce_sum(even + odd) + 1e-6f) * (row < tokens.count ? 1 : size));
      for (int64_t i = 0; i < stride; i += kLanes) store(x + i, load(x + i) * factor);
    }
    return keys;
  }

  ValueChunk value_chunk(int64_t head, Tokens tokens, int64_t width) const {
    ValueChunk chunk = at_.value_chunk(memory_, plan_, width);
    convolution_.run(tokens, plan_.value_channel + column(head), share_.columns, width, chunk.values);
    const int64_t size = plan_.decays, stride = round_up(size, kLanes);
    if (chunk.per_channel) {
      read_rows(call_.a.from(first_row_ + tokens.first, head * size), tokens.count, size, stride,
                {chunk.log_decay, stride});
      for (int64_t t = 0; t < tokens.count; t++)
        for (int64_t d = 0; d < stride; d += kLanes) {
          float* const gate = chunk.log_decay + t * stride + d;
          store(gate, log_decay(head, load(gate) + load(plan_.dt_bias + head * size + d, size - d)));
        }
    } else {
      read_gates(call_.a, tokens, head, chunk.log_decay);
      for (int64_t t = 0; t < tokens.count; t += kLanes) {
        const Vec gate = load(chunk.log_decay + t) + plan_.dt_bias[head];
        if (!chunk.corrects) store(chunk.beta + t, softplus(gate));
        store(chunk.log_decay + t, log_decay(head, gate));
      }
    }
    chunk.find_decays(chunk.per_channel ? tokens.count * stride : tokens.count);
    if (chunk.corrects) {
      read_gates(call_.b, tokens, head, chunk.beta);
      for (int64_t t = 0; t < tokens.count; t += kLanes) store(chunk.beta + t, sigmoid(load(chunk.beta + t)));
    } else {
      chunk.skip = plan_.skip[head];
    }
    return chunk;
  }

  Vec log_decay(int64_t head, Vec gate) const {
    const float rate = plan_.rates[head];
    return plan_.decay_bound ? sigmoid(gate * -rate) * float(plan_.decay_bound) : softplus(gate) * rate;
  }

  void read_gates(const TokenRows& gates, Tokens tokens, int64_t head, float* to) const {
    with_float_type(gates.dtype, [&](auto type) {
      decltype(type) column[kChunk] = {};
      const auto* const first = static_cast<const decltype(type)*>(gates.at(first_row_ + tokens.first, head));
      for (int64_t t = 0; t < tokens.count; t++) column[t] = first[t * gates.stride];
      for (int64_t t = 0; t < kChunk; t += kLanes) store(to + t, load(column + t));
    });
  }

  void write_outputs(int64_t head, Tokens tokens, const ValueChunk& chunk) const {
    write_rows({chunk.reads + tokens.count * chunk.width, chunk.width}, tokens.count, share_.columns,
               call_.out.from(first_row_ + tokens.first, column(head)));
  }

  // What several shares compute alike, the first one writes.
  void keep_drafts(int64_t head, Tokens tokens, const KeyChunk& keys, const ValueChunk& chunk) const {
    for (int64_t t = std::max<int64_t>(job_.settled - tokens.first, 0); t < tokens.count; t++) {
      const int64_t slot = job_.slot, draft = tokens.first + t - job_.settled;
      std::copy_n(chunk.values + t * chunk.width, share_.columns,
                  states_.draft_update(slot, draft, head) + share_.first_column);
      if (share_.first_column) continue;
      std::copy_n(chunk.log_decay + t * (chunk.per_channel ? keys.stride : 1), plan_.decays,
                  states_.draft_log_decay(slot, draft, head));
      if (head % plan_.group()) continue;
      std::copy_n(keys.key(t), keys.size, states_.draft_key(slot, draft, share_.key_head));
    }
  }

  // The slot's own history comes last, since the saved one may be read from it.
  void keep_inputs(int64_t channel, int64_t size) const {
    if (job_.saved) convolution_.keep(job_.saved, channel, size, states_.history(job_.save_slot));
    convolution_.keep_drafts(job_.settled, channel, size, states_.drafted(job_.slot));
    convolution_.keep(job_.settled, channel, size, states_.history(job_.slot));
  }

  const Call& call_;
  const Recurrent& plan_;
  const States& states_;
  const Job job_;
  const Share share_;
  float* const memory_;
  const Workspace& at_;
  const int64_t first_row_, tokens_;
  const bool is_new_;
  const int64_t last_head_;
  const Convolution convolution_;
};

}  // namespace

// The marks `drafts`, `save_lens` and `save_slots` may be null. A count is clamped, and a save out of range skipped.
HAL_EXPORT int hal_recurrent(const Recurrent* plan, int64_t tokens, void* inputs, int64_t inputs_stride, void* a,
                             int64_t a_dtype, int64_t a_stride, void* b, int64_t b_dtype, int64_t b_stride, void* conv,
                             void* recurrent, void* draft_inputs, float* draft_updates, int64_t slots,
                             int64_t sequences, const int32_t* query_start, const int32_t* kv_lens,
                             const int32_t* state_slots, const int32_t* drafts, const int32_t* save_lens,
                             const int32_t* save_slots, void* out, int64_t threads) {
  const int64_t out_width = plan->value_heads * plan->value_dim;
  const Call call{*plan, {inputs, plan->dtype, inputs_stride}, {a, a_dtype, a_stride}, {b, b_dtype, b_stride},
                  {out, plan->dtype, out_width}, {*plan, conv, recurrent, draft_inputs, draft_updates}};
  if (!call.states.has_memory() || !out) return kNoMemory;
  const Batch batch{query_start, kv_lens, sequences, tokens};
  ActiveSequences active(batch, state_slots);
  if (const int status = active.find(slots)) return status;

  auto job_of = [&](int64_t i) {
    const Sequence sequence = batch[i];
    const int64_t held = drafts ? std::clamp<int64_t>(drafts[i], 0, std::min(plan->max_drafts, sequence.queries)) : 0;
    Job job{sequence, state_slots[i], sequence.queries - held};
    if (!save_lens || !save_slots || save_slots[i] < 0 || save_slots[i] >= slots) return job;
    const int64_t saved = save_lens[i] - (sequence.keys - sequence.queries);
    if (saved > 0 && saved <= job.settled) job.saved = saved, job.save_slot = save_slots[i];
    return job;
  };
  int64_t longest = 1, run_tokens = 0;
  for (int64_t i = 0; i < active.count(); i++) {
    longest = std::max(longest, batch[active[i]].queries);
    run_tokens += batch[active[i]].queries;
  }

  if (tokens * out_width * plan->key_dim < kWorkWorthThreads) threads = 1;
  // A step's columns fill cache lines, so that no two threads write to one, and a chunk's fill strips.
  const int64_t fewest_columns = longest == 1 ? 16 : std::max(kStrip, 16);
  const Cut cut = choose_cut(*plan, run_tokens * plan->key_heads / longest, fewest_columns, threads);
  const Workspace workspace(*plan, cut, std::min(longest, kChunk));
  const Scratch<float> memory(threads * workspace.size);
  const int64_t key_heads = active.count() * plan->key_heads, shares = cut.shares(*plan);
  const Scratch<std::atomic<int64_t>> shares_done(key_heads);
  if (!memory || !shares_done) return kOutOfMemory;
  for (int64_t i = 0; i < key_heads; i++) new (shares_done + i) std::atomic<int64_t>(0);
  batch.clear_other_rows(out, out_width * element_size(plan->dtype), [&](int64_t i) { return active.holds(i); });

  for_each_share(threads, key_heads * shares, longest <= kChunk, [&](int64_t task, int64_t thread) {
    const int64_t head = task / shares;
    const Share share = cut.share(*plan, head % plan->key_heads, task % shares);
    const Job job = job_of(active[head / plan->key_heads]);
    const Worker worker(call, job, share, memory + thread * workspace.size, workspace);
    worker.run();
    if (++shares_done[head] == shares) worker.keep_key_inputs();
  });
  return kOk;
}

}  // namespace hal

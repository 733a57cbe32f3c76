// Moves states on by the drafts that were accepted, from the keys, updates and decays that verifying them kept.
#include "recurrent_convolution.h"

namespace hal {
namespace {

void apply_drafts(const States& states, int64_t slot, int64_t accepted, const Share& share, float* memory,
                  const Workspace& at) {
  const Recurrent& plan = states.plan;
  const int64_t width = round_up(share.columns, kStrip);
  auto read_row = [](const float* from, int64_t size, int64_t padded, float* to) {
    std::fill(std::copy_n(from, size, to), to + padded, 0.0f);
  };
  count_work(accepted * share.heads * share.columns);
  AheadList list;
  for (int64_t head = share.first_head; head < share.first_head + share.heads; head++) {
    const TokenRows pool = states.matrix(slot, head, share.first_column);
    const OpenState state(pool, plan.key_dim, share.columns, width, memory + at.states, true);
    state.read(false);
    for (int64_t first = 0; first < accepted; first += kChunk) {
      const KeyChunk keys = at.key_chunk(memory, plan, std::min(kChunk, accepted - first));
      const ValueChunk chunk = at.value_chunk(memory, plan, width);
      const int64_t decay_stride = chunk.per_channel ? keys.stride : 1;
      std::fill_n(chunk.log_decay, kChunk, 0.0f);
      for (int64_t t = 0; t < keys.tokens; t++) {
        read_row(states.draft_key(slot, first + t, share.key_head), keys.size, keys.stride, keys.key(t));
        read_row(states.draft_update(slot, first + t, head) + share.first_column, share.columns, width,
                 chunk.values + t * width);
        read_row(states.draft_log_decay(slot, first + t, head), plan.decays, decay_stride,
                 chunk.log_decay + t * decay_stride);
      }
      chunk.find_decays(keys.tokens * decay_stride);
      if (!chunk.per_channel && keys.tokens > kFewTokens) keys.transpose_into(keys.rows, keys.tokens, keys.columns);
      apply_chunk(keys, chunk, keys.tokens, state.matrix, states.after(slot, head, share.columns, list));
    }
    state.write();
  }
}

}  // namespace

HAL_EXPORT int hal_commit_drafts(const Recurrent* plan, int64_t tokens, void* conv, void* recurrent, void* draft_inputs,
                                 float* draft_updates, int64_t slots, int64_t sequences, const int32_t* query_start,
                                 const int32_t* kv_lens, const int32_t* state_slots, const int32_t* accepted,
                                 int64_t threads) {
  const States states{*plan, conv, recurrent, draft_inputs, draft_updates};
  if (!states.has_memory() || !accepted) return kNoMemory;
  const Batch batch{query_start, kv_lens, sequences, tokens};
  ActiveSequences active(batch, state_slots);
  if (const int status = active.find(slots)) return status;

  const int64_t key_heads = active.count() * plan->key_heads;
  if (active.count() * plan->value_heads * plan->value_dim * plan->key_dim < kWorkWorthThreads) threads = 1;
  const Cut cut = choose_cut(*plan, key_heads, std::max(kStrip, 16), threads);
  const Workspace workspace(*plan, cut, std::min(plan->max_drafts, kChunk));
  const Scratch<float> memory(threads * workspace.size);
  if (!memory) return kOutOfMemory;

  const int64_t shares = cut.shares(*plan);
  for_each_share(threads, key_heads * shares, true, [&](int64_t task, int64_t thread) {
    const int64_t head = task / shares, i = active[head / plan->key_heads], slot = state_slots[i];
    const int64_t count = std::clamp<int64_t>(accepted[i], 0, plan->max_drafts);
    if (!count) return;
    const Share share = cut.share(*plan, head % plan->key_heads, task % shares);
    apply_drafts(states, slot, count, share, memory + thread * workspace.size, workspace);
    if (task % (plan->key_heads * shares)) return;
    const Convolution convolution(*plan, states.drafted(slot), count, states.history(slot), false, nullptr);
    convolution.keep(count, 0, plan->channels(), states.history(slot));
  });
  return kOk;
}

}  // namespace hal

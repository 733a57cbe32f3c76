// Pooling: a row for each group of tokens, from the new tokens and a ring of each sequence's latest ones.
#include "batch.h"
#include "rotation.h"
#include "token_rows.h"
#include "vec_math.h"

namespace hal::pooling {

// Mirrored by Pooling in _plans.py.
struct Plan {
  Rope rope;
  const float *bias, *norm;  // null if it is not gated, or not normed
  int64_t dtype, head_dim, pool_ratio, overlap, first_rotated, ring;
  double eps;

  int64_t width() const { return overlap ? 2 * head_dim : head_dim; }
  int64_t span() const { return overlap ? 2 * pool_ratio : pool_ratio; }
  int64_t tail_width() const { return bias ? 2 * width() : width(); }
};

namespace {

struct Call {
  const Plan& plan;
  Batch batch;
  TokenRows values, gates, tails;  // the tails' rows are those of every slot, end to end
  const int32_t* state_slots;

  bool is_run(int64_t i) const { return !batch[i].is_padding() && state_slots[i] >= 0; }
  int64_t ring_row(int64_t slot, int64_t token) const { return slot * plan.ring + token % plan.ring; }

  // A token's values, or its gates, whether it is new or in the ring.
  const void* find(int64_t i, int64_t token, bool wants_gates) const {
    const Sequence sequence = batch[i];
    const int64_t index = token - (sequence.keys - sequence.queries);
    if (index < 0) return tails.at(ring_row(state_slots[i], token), wants_gates ? plan.width() : 0);
    return (wants_gates ? gates : values).at(sequence.first_row + index, 0);
  }

  // Gives a slot the tokens of sequence i from `first` up to `length`, as many as fit.
  void keep(int64_t i, int64_t first, int64_t length, int64_t slot) const {
    const int64_t bytes = plan.width() * element_size(plan.dtype);
    for (int64_t token = std::max(first, length - plan.ring); token < length; token++) {
      std::memmove(tails.at(ring_row(slot, token), 0), find(i, token, false), bytes);
      if (plan.bias) std::memmove(tails.at(ring_row(slot, token), plan.width()), find(i, token, true), bytes);
    }
  }
};

// Writes the row of the group that ends at `length`. `scratch` is two rows of `stride`, as `sums` is one.
template <class T> void pool(const Call& call, int64_t i, int64_t length, float* sums, float* scratch, int64_t stride) {
  const Plan& plan = call.plan;
  const int64_t size = plan.head_dim, first = std::max<int64_t>(length - plan.span(), 0);
  float *const peaks = scratch, *const totals = scratch + stride;
  auto for_each_vector = [&](auto body) {
    for (int64_t token = first; token < length; token++) {
      const int64_t half = plan.overlap && token >= length - plan.pool_ratio ? size : 0;
      const T* const values = static_cast<const T*>(call.find(i, token, false)) + half;
      const T* const gates = plan.bias ? static_cast<const T*>(call.find(i, token, true)) + half : nullptr;
      const float* const bias = plan.bias ? plan.bias + token % plan.pool_ratio * plan.width() + half : nullptr;
      for (int64_t d = 0; d < size; d += kLanes)
        body(d, load(values + d, size - d), gates ? load(gates + d, size - d) + load(bias + d, size - d) : Vec{});
    }
  };
  std::fill_n(peaks, stride, -kInf);
  std::fill_n(totals, stride, 0.0f);
  std::fill_n(sums, stride, 0.0f);
  for_each_vector([&](int64_t d, Vec, Vec logit) { store(peaks + d, max(logit, load(peaks + d))); });
  for_each_vector([&](int64_t d, Vec value, Vec logit) {
    const Vec weight = exp(logit - load(peaks + d));
    store(totals + d, load(totals + d) + weight);
    store(sums + d, fma(weight, value, load(sums + d)));
  });
  for (int64_t d = 0; d < size; d += kLanes) store(sums + d, load(sums + d) / load(totals + d));
}

}  // namespace

// `gates`, `save_lens` and `save_slots` may be null.
HAL_EXPORT int hal_pooling(const Plan* plan, int64_t tokens, void* values, int64_t values_stride, void* gates,
                           int64_t gates_stride, void* tails, int64_t capacity, int64_t sequences,
                           const int32_t* query_start, const int32_t* kv_lens, const int32_t* state_slots,
                           const int64_t* positions, const int64_t* slots, const int32_t* save_lens,
                           const int32_t* save_slots, void* out, int64_t* out_slots, int64_t threads) {
  const int64_t dtype = plan->dtype, size = plan->head_dim, ratio = plan->pool_ratio;
  const Batch batch{query_start, kv_lens, sequences, tokens};
  const Call call{*plan, batch, {values, dtype, values_stride}, {gates, dtype, gates_stride},
                  {tails, dtype, plan->tail_width()}, state_slots};
  if (!tails || !state_slots || !positions || !slots || !out || !out_slots) return kNoMemory;
  if (const int status = batch.check()) return status;

  struct End {
    int64_t sequence, length;
  };
  const int64_t stride = round_up(size, 16);
  const Scratch<int64_t> order(sequences);
  const Scratch<End> ends(tokens);
  const Scratch<float> memory(threads * 5 * stride);
  if (!order || !ends || !memory) return kOutOfMemory;
  int64_t running = 0, groups = 0;
  for (int64_t i = 0; i < sequences; i++) {
    if (!call.is_run(i)) continue;
    if (state_slots[i] >= capacity) return refuse(kBadStateSlot, i);
    order[running++] = i;
    const int64_t prefix = batch[i].keys - batch[i].queries;
    for (int64_t length = round_up(prefix + 1, ratio); length <= batch[i].keys; length += ratio)
      ends[groups++] = {i, length};
  }
  std::sort(+order, order + running, [&](int64_t i, int64_t j) { return state_slots[i] < state_slots[j]; });
  for (int64_t i = 1; i < running; i++)
    if (state_slots[order[i]] == state_slots[order[i - 1]]) return refuse(kSharedStateSlot, order[i]);

  std::memset(out, 0, tokens * size * element_size(dtype));
  std::fill_n(out_slots, tokens, -1);
  for_each_row(threads, groups, plan->span() * size, [&](int64_t index, int64_t thread) {
    const auto [i, length] = ends[index];
    const int64_t t = batch[i].first_row + batch[i].queries - 1 - (batch[i].keys - length);
    float* const row = memory + thread * 5 * stride;
    with_float_type(dtype, [](auto type) { return &pool<decltype(type)>; })(call, i, length, row, row + stride, stride);
    if (plan->norm) normalize_row(row, size, plan->norm, plan->eps);
    const Rotation rotation{row + 3 * stride, row + 4 * stride};
    const int64_t position = positions[t] - (ratio - 1);
    rotation.set(plan->rope, &position, 0);
    rotation.turn(plan->rope, row + plan->first_rotated);
    TokenRows{out, dtype, size}.write(t, 0, size, row);
    out_slots[t] = slots[t];
  });
  for_each_row(threads, running, plan->tail_width(), [&](int64_t index, int64_t) {
    const int64_t i = order[index], length = batch[i].keys, prefix = length - batch[i].queries;
    if (save_lens && save_lens[i] > prefix && save_lens[i] <= length && save_slots[i] >= 0 && save_slots[i] < capacity)
      call.keep(i, 0, save_lens[i], save_slots[i]);
    call.keep(i, prefix, length, state_slots[i]);
  });
  return kOk;
}

}  // namespace hal::pooling

// Sorts (token, expert) pairs by expert, so that each expert's weights are read once, then runs both projections.
#include "experts.h"

#include <optional>

#include "partition.h"
#include "vec_math.h"

namespace hal {
namespace {

struct Pair {
  int64_t token, expert;
  float weight;
};

// Consecutive sorted pairs of one expert, few enough for one `multiply`.
struct Segment {
  int64_t expert, begin, count;
};

HAL_INLINE Vec capped(Vec x, float cap) { return cap * tanh(x * (1.0f / cap)); }

HAL_INLINE Vec activate(const Experts& experts, Vec gate) {
  switch (experts.activation) {
    case kSilu: return silu(gate);
    case kGelu: return gate * normal_cdf(gate);
    case kGeluTanh: return gate * sigmoid(1.5957691216f * gate * fma(gate * gate, splat(0.044715f), splat(1.0f)));
    case kRelu2: return max(Vec{}, gate) * max(Vec{}, gate);
    case kSitu: return capped(gate, float(experts.gate_cap)) * sigmoid(gate);
    default: return gate * sigmoid(float(experts.alpha) * gate);
  }
}

// `ups` is null if the experts are not gated.
void activate_row(const Experts& experts, const float* gates, const float* ups, int64_t count, float* out) {
  const Vec limit = splat(float(experts.limit)), up_offset = splat(experts.activation == kGptOss ? 1.0f : 0.0f);
  for (int64_t i = 0; i < count; i += kLanes) {
    Vec y = activate(experts, min(limit, load(gates + i)));
    if (experts.activation == kSitu) y *= capped(load(ups + i), float(experts.up_cap));
    else if (ups) y *= max(-limit, min(limit, load(ups + i))) + up_offset;
    store(out + i, y, count - i);
  }
}

class Run {
 public:
  Run(const Experts& experts, int64_t dtype, int64_t tokens, int64_t threads)
      : experts_(experts),
        up_(experts.w13, dtype),
        down_(experts.w2, dtype),
        tokens_(tokens),
        capacity_(tokens * experts.top_k),
        threads_(threads),
        most_rows_(most_task_rows(capacity_ / experts.experts)),
        product_floats_(std::min(capacity_, kMaxInputs) * product_stride(most_rows_)),
        thread_floats_(2 * product_floats_ + std::max(up_.scratch_floats(capacity_), down_.scratch_floats(capacity_))),
        floats_(tokens * experts.scratch_floats() + threads * thread_floats_),
        inputs_(2 * capacity_ + tokens),
        pairs_(capacity_),
        segments_(capacity_),
        indices_(capacity_ + experts.local_experts + 1) {}

  bool allocated() const { return floats_ && inputs_ && pairs_ && segments_ && indices_; }

  // A counting sort, which drops the pairs whose expert is not here.
  void sort(Routing routing) {
    int64_t *locals = indices_, *starts = indices_ + capacity_;
    std::fill_n(starts, experts_.local_experts + 1, 0);
    for (int64_t i = 0; i < capacity_; i++)
      if ((locals[i] = local_id(routing.id(i))) >= 0) starts[locals[i] + 1]++;
    for (int64_t e = 0; e < experts_.local_experts; e++) {
      const int64_t count = starts[e + 1], parts = ceil_div(count, kMaxInputs);
      for (int64_t part = 0; part < parts; part++) {
        const int64_t begin = part * count / parts, end = (part + 1) * count / parts;
        segments_[segment_count_++] = {e, starts[e] + begin, end - begin};
      }
      starts[e + 1] += starts[e];
    }
    pair_count_ = starts[experts_.local_experts];
    for (int64_t i = 0; i < capacity_; i++)
      if (locals[i] >= 0) pairs_[starts[locals[i]]++] = {i / experts_.top_k, locals[i], routing.weights[i]};
  }

  // A token's experts share one prepared row, unless each smooths it in its own way.
  void prepare_tokens(TokenRows x) {
    const Matrix& w13 = experts_.w13;
    Input* shared = inputs_ + 2 * capacity_;
    for_each_row(threads_, w13.smooth ? pair_count_ : tokens_, w13.columns, [&](int64_t i, int64_t) {
      float* row = token_rows() + i * w13.input_floats();
      x.read(w13.smooth ? pairs_[i].token : i, w13.columns, row);
      (w13.smooth ? inputs_ : shared)[i] = up_.prepare(w13.smooth ? pairs_[i].expert : 0, row);
    });
    for (int64_t i = 0; i < pair_count_; i++) {
      if (!w13.smooth) inputs_[i] = shared[pairs_[i].token];
      if (experts_.weight_input) inputs_[i].scale *= pairs_[i].weight;
    }
  }

  int64_t up_tasks() const { return up_partition().tasks(); }

  void project_up(int64_t task, int64_t thread) const {
    const Matrix &w13 = experts_.w13, &w2 = experts_.w2;
    const bool gated = w13.rows > w2.columns;
    const Products gates = products(thread, 0), ups = products(thread, 1);
    up_partition().for_each_piece(task, [&](Rows piece) {
      const auto [expert, begin, count] = segments_[piece.matrix];
      const Rows gate_rows{expert, piece.first, piece.count}, up_rows{expert, w2.columns + piece.first, piece.count};
      const char* const upcoming = gated ? w13.codes.row(expert, up_rows.first) : nullptr;
      up_.multiply(gate_rows, inputs_ + begin, count, gates, upcoming, scratch(thread));
      if (gated) up_.multiply(up_rows, inputs_ + begin, count, ups, nullptr, scratch(thread));
      for (int64_t t = 0; t < count; t++)
        activate_row(experts_, gates[t], gated ? ups[t] : nullptr, piece.count, activations(begin + t) + piece.first);
    });
  }

  void prepare_activations() {
    for_each_row(threads_, pair_count_, experts_.w2.columns, [&](int64_t i, int64_t) {
      inputs_[capacity_ + i] = down_.prepare(pairs_[i].expert, activations(i));
    });
  }

  int64_t most_rows() const { return most_rows_; }

  // Adds to some columns of every token's sums.
  void project_down(Rows piece, float* sums, int64_t sums_stride, int64_t thread) const {
    const Products outputs = products(thread, 0);
    for (int64_t s = 0; s < segment_count_; s++) {
      const auto [expert, begin, count] = segments_[s];
      const bool is_last = s + 1 == segment_count_;
      const char* const upcoming = is_last ? nullptr : experts_.w2.codes.row(segments_[s + 1].expert, piece.first);
      down_.multiply({expert, piece.first, piece.count}, inputs_ + capacity_ + begin, count, outputs, upcoming,
                     scratch(thread));
      for (int64_t t = 0; t < count; t++) {
        const Pair& pair = pairs_[begin + t];
        const Vec weight = splat(experts_.weight_input ? 1.0f : pair.weight);
        float* const sum = sums + pair.token * sums_stride + piece.first;
        for (int64_t r = 0, left = piece.count; left > 0; r += kLanes, left -= kLanes)
          store(sum + r, fma(load(outputs[t] + r), weight, load(sum + r, left)), left);
      }
    }
  }

 private:
  Partition up_partition() const { return {segment_count_, experts_.w2.columns, most_rows_, threads_}; }

  // -1 for an expert that is not here.
  int64_t local_id(int64_t id) const {
    if (id < 0 || id >= experts_.experts) return -1;
    const int64_t local = experts_.expert_map ? experts_.expert_map[id] : id;
    return local >= 0 && local < experts_.local_experts ? local : -1;
  }

  // `floats_` holds each thread's two products and its scratch, then the pairs' activations, then the prepared tokens.
  Products products(int64_t thread, int64_t index) const {
    return {floats_ + thread * thread_floats_ + index * product_floats_, product_stride(most_rows_)};
  }
  float* scratch(int64_t thread) const { return products(thread, 2).data; }
  float* activations(int64_t pair) const {
    return floats_ + threads_ * thread_floats_ + pair * experts_.w2.input_floats();
  }
  float* token_rows() const { return activations(capacity_); }

  const Experts& experts_;
  const Multiplier up_, down_;
  const int64_t tokens_, capacity_, threads_, most_rows_, product_floats_, thread_floats_;
  int64_t pair_count_ = 0, segment_count_ = 0;
  Scratch<float> floats_;
  Scratch<Input> inputs_;  // per pair for w13, per pair for w2, per token
  Scratch<Pair> pairs_;
  Scratch<Segment> segments_;
  Scratch<int64_t> indices_;
};

}  // namespace

// Routed and shared experts go through each projection together, so a call has two barriers with or without the latter.
Status add_experts(Chosen routed, Chosen shared, TokenRows x, int64_t tokens, float* sums, int64_t sums_stride,
                   int64_t threads) {
  auto work = [&](const Experts* of) { return of ? tokens * of->top_k * of->w2.rows * of->w2.columns : 0; };
  if (work(routed.experts) + work(shared.experts) < kWorthThreads) threads = 1;

  std::optional<Run> runs[2];
  int64_t count = 0, up_tasks = 0, most_rows = kMaxRows;
  for (const Chosen& chosen : {routed, shared}) {
    if (!chosen.experts) continue;
    Run& run = runs[count++].emplace(*chosen.experts, x.dtype, tokens, threads);
    if (!run.allocated()) return kOutOfMemory;
    run.sort(chosen.routing);
    run.prepare_tokens(x);
    up_tasks += run.up_tasks();
    most_rows = std::min(most_rows, run.most_rows());
  }
  if (up_tasks == 0) return kOk;

  const int64_t routed_tasks = runs[0]->up_tasks();
  parallel_for(threads, up_tasks, [&](int64_t task, int64_t thread) {
    if (task < routed_tasks) runs[0]->project_up(task, thread);
    else runs[1]->project_up(task - routed_tasks, thread);
  });
  for (int64_t i = 0; i < count; i++) runs[i]->prepare_activations();

  // A task owns some output columns of every token, so the sums need no locks and their order is fixed.
  const Partition partition(1, routed.experts->w2.rows, most_rows, threads);
  parallel_for(threads, partition.tasks(), [&](int64_t task, int64_t thread) {
    partition.for_each_piece(task, [&](Rows piece) {
      for (int64_t i = 0; i < count; i++) runs[i]->project_down(piece, sums, sums_stride, thread);
    });
  });
  return kOk;
}

}  // namespace hal

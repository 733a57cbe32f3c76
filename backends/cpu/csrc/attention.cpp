// Paged attention for any batch.
//
// The query heads that share a KV head are folded into rows, token by token, and a job is a block of those rows. Each
// tile of keys gets a softmax of its own. A part merges its tiles in order, and the result merges the parts in order.
// Tiles and parts sit at fixed positions in the sequence, so a row's bits depend on nothing but its query and keys:
// not on the batch, the chunking, the layout, the threads, nor on whether they ran side by side (split-KV).
// With indices, a query's chosen keys stand for its sequence, in rising order.
#include "attention_worker.h"

namespace hal::attention {
namespace {

// Multiply-adds, a memory read counting as two rows, below which waking threads costs more than it saves.
constexpr int64_t kWorkWorthThreads = 1 << 16;

// A piece of a job's keys, or one row of a split job to merge.
struct Task {
  const Split* split;
  int64_t index;
};

template <class T> int run(const Call& call, int64_t threads) {
  double work = 0;
  for_each_job(call, threads, [&](const Job& job) { work += job.work(); });
  if (work * call.width < kWorkWorthThreads) threads = 1;

  int64_t jobs = 0, pieces = 0, merges = 0, partial_rows = 0;
  Workspace<T> workspace(call);
  for_each_job(call, threads, [&](const Job& job) {
    const Split cut = split(job, work, threads);
    jobs++;
    pieces += cut.pieces;
    merges += cut.pieces > 1 ? job.all_rows() : 0;
    partial_rows += cut.partial_rows();
    workspace.make_room(job);
  });
  const int64_t row_floats = Softmax::row_floats(call.width), size = call.plan.cache.head_dim;
  const Scratch<Split> splits(jobs);
  const Scratch<Task> tasks(pieces + merges);
  const Scratch<int64_t> dim_offsets(size);
  const Scratch<float> memory(threads * workspace.size + partial_rows * row_floats);
  if (!splits || !tasks || !dim_offsets || !memory) return kOutOfMemory;
  for (int64_t d = 0; d < size; d++) dim_offsets[d] = d * call.cache.k.dim_stride;

  Split* next_split = splits;
  Task *next_piece = tasks, *next_merge = tasks + pieces;
  float* partials = memory + threads * workspace.size;
  for_each_job(call, threads, [&](const Job& job) {
    Split* const cut = next_split++;
    *cut = split(job, work, threads);
    cut->partials = std::exchange(partials, partials + cut->partial_rows() * row_floats);
    for (int64_t i = 0; i < cut->pieces; i++) *next_piece++ = {cut, i};
    for (int64_t row = 0; cut->pieces > 1 && row < job.all_rows(); row++) *next_merge++ = {cut, row};
  });

  auto totals = [&](int64_t thread) { return Totals<T>(call, memory + thread * workspace.size, workspace); };
  parallel_for(threads, pieces, [&](int64_t index, int64_t thread) {
    const Split* const cut = tasks[index].split;
    const Job& job = cut->job;
    const Range units = cut->piece(tasks[index].index), walk = job.keys & keys_of(units, cut->unit_keys);
    count_work(Job{job.sequence, job.heads, job.rows, walk}.work());
    Worker<T> worker(call, job, walk, memory + thread * workspace.size, workspace, dim_offsets);
    if (cut->pieces == 1)
      return totals(thread).finish(job, [&](Range keys, const Softmax& part) { worker.attend(keys, part); });
    for (int64_t unit = units.first; unit < units.last; unit++) {
      const Softmax partial = cut->softmax(unit, call.width);
      partial.clear(job.all_rows());
      worker.attend(walk & keys_of({unit, unit + 1}, cut->unit_keys), partial);
    }
  });
  if (!merges) return kOk;
  parallel_for(threads, merges, [&](int64_t index, int64_t thread) {
    const Split& cut = *tasks[pieces + index].split;
    const int64_t row = tasks[pieces + index].index;
    count_work(cut.units().size());
    totals(thread).finish(cut.job.only(row), [&](Range keys, const Softmax& part) {
      const Range units = units_of(keys, cut.unit_keys);
      for (int64_t unit = units.first; unit < units.last; unit++)
        part.merge(cut.softmax(unit, call.width).from(row), 1);
    });
  });
  return kOk;
}

}  // namespace

HAL_EXPORT int hal_attention(const Plan* plan, int64_t tokens, const void* q, int64_t q_row, int64_t q_column,
                             int64_t sequences, const int32_t* query_start, const int32_t* kv_lens,
                             const int32_t* block_table, int64_t table_width, const int32_t* indices,
                             int64_t index_row, int64_t index_column, void* out, float* lse, HAL_CACHE_PARAMETERS,
                             int64_t threads) {
  const Batch batch{query_start, kv_lens, sequences, tokens};
  const Heads queries{q, q_row, q_column}, chosen{indices, index_row, index_column};
  const Call call{*plan, batch, HAL_CACHE, block_table, table_width, queries, chosen, out, lse};
  if (const int status = call.check()) return status;
  const int64_t row_bytes = plan->heads * plan->cache.value_dim * element_size(plan->cache.dtype);
  auto is_run = [&](int64_t i) { return !batch[i].is_padding(); };
  batch.clear_other_rows(out, row_bytes, is_run);
  if (lse) batch.clear_other_rows(lse, plan->heads * sizeof(float), is_run);
  if (plan->cache.stored == kE4M3) return run<e4m3>(call, threads);
  if (plan->cache.stored == kInt8) return run<int8_t>(call, threads);
  return with_float_type(plan->cache.dtype, [&](auto type) { return run<decltype(type)>(call, threads); });
}

}  // namespace hal::attention

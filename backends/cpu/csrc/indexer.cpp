// The indexer of sparse attention: scores for every key that a query sees, and then the highest of them.
//
// Queries go through in chunks whose scores fit a fixed budget. Threads share out a chunk's tiles of keys, and then its
// queries. A score is one chain of steps, so the choice depends on neither the batch nor the threads.
#include "paged_rows.h"
#include "top_k.h"

namespace hal::indexer {

// Mirrored by Indexer in _plans.py.
struct Plan {
  RowForm cache;
  int64_t heads, head_dim, top_k, group_size, local_groups, per_head, expands, num_indices;
};

namespace {

constexpr int64_t kTileKeys = 64;
// The scores that a chunk may hold for each thread, unless one query has more.
constexpr int64_t kThreadScores = 1 << 19;
constexpr int64_t kMostChunkJobs = 256;
// A job's queries share a packed tile. They have at most this many heads in all, unless one query has more.
constexpr int64_t kJobHeads = 512;
// Heads whose products with a tile are made at a time, and stay in L1.
constexpr int64_t kBlockHeads = 24;
// Multiply-adds below which waking threads costs more than it saves.
constexpr int64_t kWorkWorthThreads = 1 << 19;

struct Call {
  const Plan& plan;
  Batch batch;
  Pool pool;
  const int32_t* block_table;
  int64_t table_width;
  Heads q;
  const float* weights;  // or null for ones
  int64_t weights_stride;
  int32_t* out;
  RowPart keys{plan.cache, pool, plan.head_dim};
  int64_t lists = plan.per_head ? plan.heads : 1;  // of scores, for each query

  RowTable table(int64_t sequence) const { return {plan.cache, block_table + sequence * table_width}; }

  int check(int64_t blocks) const {
    if (!keys.has_memory() || !block_table || !q.data || !out) return kNoMemory;
    if (const int status = batch.check()) return status;
    for (int64_t i = 0; i < batch.sequences; i++) {
      const int64_t rows = batch[i].is_padding() ? 0 : batch[i].keys / plan.cache.pool_ratio;
      if (rows && table(i).column(rows - 1) >= table_width) return refuse(kTableTooShort, i);
      if (const int64_t bad = table(i).find_bad_column({0, rows}, blocks); bad >= 0)
        return refuse(kBadBlock, i * table_width + bad);
    }
    return kOk;
  }
};

// Some queries that follow each other in a sequence.
struct Job {
  int64_t sequence, first_row, queries, first_seen;  // the first query sees this many tokens
  int64_t keys;                                      // to be scored: none if every candidate is chosen anyway
  int64_t first_tile, first_list, first_score;       // in the chunk

  int64_t stride() const { return round_up(keys, kTileKeys); }
};

template <class Word> class Scorer {
 public:
  Scorer(const Call& call, Arena& arena, int64_t most_queries)
      : call_(call), plan_(call.plan), words_(words_for<Word>(plan_.head_dim)),
        queries_(arena.take<Word>(most_queries * plan_.heads * words_)), rows_(arena.take<Word>(kLanes * words_)),
        keys_(arena.take_strips<Word>(words_, kTileKeys)), products_(arena.take<float>(kBlockHeads * kTileKeys)) {}

  void run(const Job& job, Range keys, float* scores) {
    const int64_t dtype = plan_.cache.dtype, rows = job.queries * plan_.heads;
    count_work(rows * keys.size());
    for (int64_t i = 0; i < rows; i++) {
      const void* const head = head_at(call_.q, dtype, job.first_row + i / plan_.heads, i % plan_.heads);
      Elements{head, dtype, plan_.head_dim}.write_words(queries_ + i * words_);
    }
    const RowTable table = call_.table(job.sequence);
    RowPlace places[kTileKeys];
    auto locate = [&](int64_t first) { return table.locate(keys & Range{first, first + kTileKeys}, places); };
    auto find_key = [&](int64_t i, Word* room) { return call_.keys[places[i]].as_words(room); };
    for (int64_t first = keys.first, count = locate(first); count > 0; first += kTileKeys) {
      pack_columns(count, words_, rows_, keys_, find_key);
      const int64_t columns = round_up(count, kLanes);
      count = locate(first + kTileKeys);
      call_.keys.list(places, count, upcoming_);
      score(job, columns, scores + first, upcoming_.take());
    }
  }

 private:
  void score(const Job& job, int64_t columns, float* scores, Ahead ahead) const {
    const int64_t heads = plan_.heads, rows = job.queries * heads;
    if (plan_.per_head)
      return multiply({rows, columns, words_}, queries_, words_, keys_.from(0), {scores, job.stride()}, 0, ahead);
    for (int64_t first = 0; first < rows; first += kBlockHeads) {
      const Range block{first, std::min(first + kBlockHeads, rows)};
      multiply({block.size(), columns, words_}, queries_ + first * words_, words_, keys_.from(0),
               {products_, kTileKeys}, 0, ahead.part(block.first, block.last, rows));
      for (int64_t query = first / heads; query * heads < block.last; query++) {
        const Range own = block & Range{query * heads, (query + 1) * heads};
        const float* const weights =
            call_.weights ? call_.weights + (job.first_row + query) * call_.weights_stride : nullptr;
        add_heads(products_ + (own.first - first) * kTileKeys, weights, own - query * heads, columns,
                  scores + query * job.stride());
      }
    }
  }

  static void add_heads(const float* products, const float* weights, Range heads, int64_t columns, float* scores) {
    for (int64_t key = 0; key < columns; key += 4 * kLanes) {
      Vec sums[4];
      HAL_UNROLL for (int v = 0; v < 4; v++) sums[v] = heads.first ? load(scores + key + v * kLanes) : Vec{};
      const float* row = products + key;
      for (int64_t head = heads.first; head < heads.last; head++, row += kTileKeys) {
        const Vec weight = splat(weights ? weights[head] : 1);
        HAL_UNROLL for (int v = 0; v < 4; v++) sums[v] = fma(max(Vec{}, load(row + v * kLanes)), weight, sums[v]);
      }
      HAL_UNROLL for (int v = 0; v < 4; v++) store(scores + key + v * kLanes, sums[v]);
    }
  }

  const Call& call_;
  const Plan& plan_;
  const int64_t words_;
  Word *const queries_, *const rows_;
  const Strips<Word> keys_;
  float* const products_;  // [head, key]
  AheadList upcoming_;
};

// Leaves the highest score of each whole group, in place.
void pool_scores(float* scores, int64_t count, int64_t size) {
  for (int64_t first = 0; first < count; first += size) {
    const int64_t last = std::min(first + size, count);
    Vec highest = splat(-kInf);
    for (int64_t i = first; i < last; i += kLanes)
      highest = max(keep_first(load(scores + i, last - i), last - i, -kInf), highest);
    scores[first / size] = reduce_max(highest);
  }
}

// Writes one list of the result, for a query that sees `seen` tokens. `scores` is null if it chooses all it can.
void choose(const Plan& plan, float* scores, int64_t seen, int32_t* out) {
  const int64_t ratio = plan.cache.pool_ratio, candidates = ceil_div(seen / ratio, plan.group_size);
  const int64_t first_local = std::max<int64_t>(candidates - plan.local_groups, 0);
  count_work(seen / ratio);
  if (scores && plan.group_size > 1) pool_scores(scores, seen, plan.group_size);
  int64_t count = top_k(scores, first_local, plan.top_k - plan.local_groups, out);
  for (int64_t i = first_local; i < candidates; i++) out[count++] = int32_t(i);
  if (!plan.expands) return;

  // From the back, so that no candidate is overwritten before it is read. Only the last can be partly seen.
  const int64_t span = ratio * plan.group_size;
  for (int64_t i = 0; i < seen % ratio; i++) out[count * span + i] = int32_t(seen - seen % ratio + i);
  for (int64_t i = count - 1; i >= 0; i--) {
    const int64_t first = out[i] * span;
    for (int64_t j = 0; j < std::min(span, seen - first); j++) out[i * span + j] = int32_t(first + j);
  }
}

// Calls `body(jobs, count)` for each chunk. `jobs[count]` marks where the chunk ends.
template <class Body> void for_each_chunk(const Call& call, int64_t threads, Body body) {
  const Plan& plan = call.plan;
  const int64_t budget = threads * kThreadScores;
  Job jobs[kMostChunkJobs + 1] = {};
  int64_t count = 0;
  for (int64_t i = 0; i < call.batch.sequences; i++) {
    const Sequence sequence = call.batch[i];
    if (sequence.is_padding()) continue;
    const int64_t fit = budget / (call.lists * (sequence.keys / plan.cache.pool_ratio + kTileKeys));
    const int64_t step = std::max<int64_t>(std::min(kJobHeads / plan.heads, fit), 1);
    for (int64_t first = 0; first < sequence.queries; first += step) {
      const int64_t queries = std::min(step, sequence.queries - first);
      const int64_t seen = sequence.keys - sequence.queries + first + 1;
      const int64_t rows = (seen + queries - 1) / plan.cache.pool_ratio;
      const int64_t keys = ceil_div(rows, plan.group_size) > plan.top_k ? rows : 0;
      const int64_t lists = queries * call.lists, scores = lists * round_up(keys, kTileKeys);
      if (count == kMostChunkJobs || (count && jobs[count].first_score + scores > budget))
        body(jobs, std::exchange(count, 0));
      Job &job = jobs[count++], &end = jobs[count];
      job = {i, sequence.first_row + first, queries, seen, keys, job.first_tile, job.first_list, job.first_score};
      end.first_tile = job.first_tile + ceil_div(keys, kTileKeys);
      end.first_list = job.first_list + lists;
      end.first_score = job.first_score + scores;
    }
  }
  if (count) body(jobs, count);
}

// The job that holds `index` of the things that `first` counts.
const Job* find_job(const Job* jobs, int64_t count, int64_t Job::*first, int64_t index) {
  return std::partition_point(jobs, jobs + count, [&](const Job& job) { return job.*first <= index; }) - 1;
}

template <class Word> Status run(const Call& call, int64_t threads) {
  int64_t most_scores = 0, most_queries = 0;
  for_each_chunk(call, threads, [&](const Job* jobs, int64_t count) {
    most_scores = std::max(most_scores, jobs[count].first_score);
    for (int64_t i = 0; i < count; i++) most_queries = std::max(most_queries, jobs[i].queries);
  });
  Arena sizes;
  Scorer<Word>(call, sizes, most_queries);
  const Scratch<float> scores(most_scores), memory(threads * sizes.floats());
  if (!scores || !memory) return kOutOfMemory;

  for_each_chunk(call, threads, [&](const Job* jobs, int64_t count) {
    const int64_t tiles = jobs[count].first_tile, work = jobs[count].first_score / call.lists * call.plan.heads;
    const int64_t team = work * call.plan.head_dim < kWorkWorthThreads ? 1 : threads;
    const int64_t tasks = std::min(tiles, team * std::clamp<int64_t>(tiles / (16 * team), 1, 8));
    parallel_for(team, tasks, [&](int64_t task, int64_t thread) {
      Arena arena(memory + thread * sizes.floats());
      Scorer<Word> scorer(call, arena, most_queries);
      const Range own{tiles * task / tasks, tiles * (task + 1) / tasks};
      for (const Job* job = find_job(jobs, count, &Job::first_tile, own.first); job->first_tile < own.last; job++) {
        const Range part = (own & Range{job->first_tile, job[1].first_tile}) - job->first_tile;
        const Range keys{part.first * kTileKeys, std::min(part.last * kTileKeys, job->keys)};
        if (keys.size() > 0) scorer.run(*job, keys, scores + job->first_score);
      }
    });
    parallel_for(team, jobs[count].first_list, [&](int64_t index, int64_t) {
      const Job& job = *find_job(jobs, count, &Job::first_list, index);
      const int64_t list = index - job.first_list;
      float* const own = job.keys ? scores + job.first_score + list * job.stride() : nullptr;
      int32_t* const out = call.out + (job.first_row * call.lists + list) * call.plan.num_indices;
      choose(call.plan, own, job.first_seen + list / call.lists, out);
    });
  });
  return kOk;
}

}  // namespace

HAL_EXPORT int hal_indexer(const Plan* plan, int64_t tokens, const void* q, int64_t q_row, int64_t q_column,
                           const float* weights, int64_t weights_stride, int64_t sequences, const int32_t* query_start,
                           const int32_t* kv_lens, const int32_t* block_table, int64_t table_width, int32_t* out,
                           void* keys, int64_t blocks, int64_t threads) {
  const Pool pool{keys, plan->cache.block_rows() * plan->head_dim, plan->head_dim, 0, 1, {}};
  const Batch batch{query_start, kv_lens, sequences, tokens};
  const Call call{*plan, batch, pool, block_table, table_width, {q, q_row, q_column}, weights, weights_stride, out};
  if (const int status = call.check(blocks)) return status;
  std::fill_n(out, tokens * call.lists * plan->num_indices, -1);
  return with_word(plan->cache.dtype, [&](auto word) { return run<decltype(word)>(call, threads); });
}

}  // namespace hal::indexer

// The expanded form of latent attention, for many queries on one sequence.
//
// A job is some queries of one head. It turns a tile of latents at a time into that head's keys and values, and takes
// all its queries through the tile, so expanded keys never reach memory.
#include "latent_call.h"

namespace hal::latent {
namespace {

struct Job {
  int64_t sequence, head;
  Range tokens;
};

// Calls `body(job)` for each job, a sequence's latest queries first, as those take longest.
template <class Body> void for_each_job(const Call& call, int64_t threads, Body body) {
  int64_t all_queries = 0;
  for (int64_t i = 0; i < call.batch.sequences; i++)
    if (call.expands[i]) all_queries += call.batch[i].queries;
  if (!all_queries) return;
  // Each cut expands the keys once more, so queries are cut only to give every thread a job.
  const int64_t most = std::clamp(all_queries * call.plan.heads / threads, 4 * kBlockQueries, kMostExpandedQueries);
  for (int64_t i = 0; i < call.batch.sequences; i++) {
    const Sequence s = call.batch[i];
    if (!call.expands[i]) continue;
    const int64_t step = round_up(ceil_div(s.queries, ceil_div(s.queries, most)), kBlockQueries);
    for (int64_t first = (s.queries - 1) / step * step; first >= 0; first -= step)
      for (int64_t head = 0; head < call.plan.heads; head++)
        body(Job{i, head, {first, std::min(first + step, s.queries)}});
  }
}

template <class Word> class Worker {
 public:
  Worker(const Call& call, Arena& arena, int64_t most_queries)
      : call_(call),
        plan_(call.plan),
        latent_words_(words_for<Word>(plan_.latent_dim)),
        head_words_(words_for<Word>(plan_.head_dim)),
        key_words_(head_words_ + words_for<Word>(plan_.rotary_dim)),
        up_columns_(round_up(plan_.head_dim + plan_.value_dim, kLanes)),
        rows_(arena.take<Word>(kLanes * std::max(latent_words_, key_words_))),
        latents_(arena.take<Word>(kTileKeys * spread(latent_words_))),
        expanded_(arena.take<float>(kTileKeys * spread(up_columns_))),
        up_(arena.take_strips<Word>(latent_words_, up_columns_)),
        queries_(arena.take_strips<Word>(key_words_, most_queries)),
        first_seen_(arena.take<int32_t>(round_up(most_queries, kLanes))),
        last_seen_(arena.take<int32_t>(round_up(most_queries, kLanes))),
        tile_(arena, key_words_, plan_.value_dim),
        sums_(arena, most_queries, plan_.value_dim),
        softmax_(arena, call.scale) {}

  void run(const Job& job) {
    const Sequence sequence = call_.batch[job.sequence];
    const RowTable table = call_.table(job.sequence);
    const int64_t count = job.tokens.size(), first_row = sequence.first_row + job.tokens.first;
    const Range keys = call_.seen(sequence, job.tokens);
    count_work(keys.size() * (count * (key_words_ + plan_.value_dim) + up_columns_ * latent_words_));
    take_head(job.head, first_row, count);
    for (int64_t i = 0; i < round_up(count, kLanes); i++) {
      const int64_t token = job.tokens.first + std::min(i, count - 1);
      const Range seen = call_.seen(sequence, {token, token + 1});
      first_seen_[i] = int32_t(seen.first), last_seen_[i] = int32_t(seen.last);
    }
    sums_.clear(count);

    for (int64_t origin = keys.first; origin < keys.last; origin += kTileKeys) {
      const Range tile = keys & Range{origin, origin + kTileKeys};
      RowPlace next[kTileKeys];
      call_.list(next, table.locate(keys & Range{tile.last, tile.last + kTileKeys}, next), ahead_);
      expand(table, tile, ahead_.take());
      for (int64_t first = 0; first < count; first += kBlockQueries)
        attend({first, std::min(first + kBlockQueries, count)}, tile);
    }
    for (int64_t i = 0; i < count; i++) call_.write_result(first_row + i, job.head, sums_.from(i));
  }

 private:
  void take_head(int64_t head, int64_t first_row, int64_t count) const {
    const Stack& up = plan_.up.codes;
    pack_columns(plan_.head_dim + plan_.value_dim, latent_words_, rows_, up_, [&](int64_t i, Word* to) {
      return Elements{up.row(0, call_.first_up_row(head) + i), up.dtype, plan_.latent_dim}.as_words(to);
    });
    const int64_t bytes = (plan_.head_dim + plan_.rotary_dim) * element_size(plan_.cache.dtype);
    pack_columns(count, key_words_, rows_, queries_, [&](int64_t i, Word* to) {
      if (i + 4 < count) prefetch(call_.query(first_row + i + 4, head, 0, 0).data, bytes);
      call_.query(first_row + i, head, 0, plan_.head_dim).write_words(to);
      call_.query(first_row + i, head, plan_.head_dim, plan_.rotary_dim).write_words(to + head_words_);
      return to;
    });
  }

  void expand(const RowTable& table, Range keys, Ahead ahead) const {
    const int64_t count = keys.size(), stride = spread(up_columns_), size = plan_.value_dim;
    for (int64_t i = 0; i < count; i++) {
      const RowPlace place = table[keys.first + i];
      call_.latent[place].write_words(latents_ + i * spread(latent_words_));
      call_.rotary[place].write_words(tile_.keys + i * tile_.key_stride + head_words_);
    }
    multiply({count, up_columns_, latent_words_}, latents_, spread(latent_words_), up_.from(0), {expanded_, stride}, 0,
             ahead);
    for (int64_t i = 0; i < count; i++) {
      float *const key = expanded_ + i * stride, *const value = key + plan_.head_dim;
      // A weight of zero would not hide a NaN from the queries that do not see it. In a key, the mask does.
      Vec zeros{};
      for (int64_t d = 0; d < size; d += kLanes) zeros += load(value + d, size - d) * 0;
      if (const float poison = reduce_sum(zeros); poison != 0) key[0] = poison, std::fill_n(value, size, 0.0f);
      to_words(key, plan_.head_dim, tile_.keys + i * tile_.key_stride);
    }
    pack_steps(expanded_ + plan_.head_dim, stride, count, size, tile_.values);
  }

  void attend(Range block, Range tile) const {
    const Range by_any = tile & Range{first_seen_[block.first], last_seen_[block.last - 1]};
    if (by_any.size() <= 0) return;
    const bool is_masked = first_seen_[block.last - 1] > tile.first || last_seen_[block.first] < by_any.last;
    const Mask mask{first_seen_ + block.first, last_seen_ + block.first, int32_t(tile.first)};
    softmax_.add(queries_.from(0, block.first), block.size(), tile_, by_any.last - tile.first,
                 is_masked ? &mask : nullptr, sums_.from(block.first), tile.first <= first_seen_[block.first], {});
  }

  const Call& call_;
  const Plan& plan_;
  const int64_t latent_words_, head_words_, key_words_, up_columns_;
  Word *const rows_, *const latents_;
  float* const expanded_;  // [key, the key's elements and then the value's]
  const Strips<Word> up_, queries_;
  int32_t *const first_seen_, *const last_seen_;
  const Tile<Word> tile_;
  const Sums sums_;
  const BlockSoftmax<Word> softmax_;
  AheadList ahead_;
};

template <class Word> Status run(const Call& call, int64_t threads) {
  int64_t count = 0, most_queries = 0;
  for_each_job(call, threads, [&](const Job& job) {
    count++;
    most_queries = std::max(most_queries, job.tokens.size());
  });
  if (!count) return kOk;
  Arena sizes;
  Worker<Word>(call, sizes, most_queries);
  const Scratch<Job> jobs(count);
  const Scratch<float> memory(threads * sizes.floats());
  if (!jobs || !memory) return kOutOfMemory;
  Job* next = jobs;
  for_each_job(call, threads, [&](const Job& job) { *next++ = job; });
  parallel_for(threads, count, [&](int64_t index, int64_t thread) {
    Arena arena(memory + thread * sizes.floats());
    Worker<Word>(call, arena, most_queries).run(jobs[index]);
  });
  return kOk;
}

}  // namespace

Status run_expanded(const Call& call, int64_t threads) {
  return with_word(call.plan.cache.dtype, [&](auto word) { return run<decltype(word)>(call, threads); });
}

}  // namespace hal::latent

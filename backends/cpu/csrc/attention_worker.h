// What one thread does with one job of attention.
#pragma once

#include "attention_jobs.h"

namespace hal::attention {

// Where one thread keeps what, in floats or words.
template <class T> class Workspace {
 public:
  int64_t queries = 0, total = 0, part = 0, tile = 0, scores = 0, keys = 0, values = 0, sorted = 0, runs = 0, size = 0;

  explicit Workspace(const Call& call) : call_(call) {}

  void make_room(const Job& job) {
    const CacheForm& form = call_.plan.cache;
    const bool packs = job.rows.size() > kFewRows;
    packs_ |= packs;
    rows_ = std::max(rows_, job.all_rows());
    tile_rows_ = std::max(tile_rows_, packs ? kTileRows : job.all_rows());
    if (call_.plan.top_k) runs_ = std::max(runs_, ceil_div(job.keys.last, call_.run));

    auto take = [&](int64_t count) { return std::exchange(size, size + round_up(count, 16)); };
    size = 0;
    queries = take(rows_ * call_.query_width);
    total = take(rows_ * Softmax::row_floats(call_.width));
    part = take(rows_ * Softmax::row_floats(call_.width));
    tile = take(tile_rows_ * Softmax::row_floats(call_.width));
    scores = take(tile_rows_ * kTileKeys);
    const bool packs_keys = packs_ || !Pages<T>::keys_are_direct(form, call_.cache.k, call_.run);
    keys = take(packs_keys ? form.head_dim * kTileKeys : 0);
    const bool packs_values = packs_ || !Pages<T>::values_are_direct(form, call_.cache.v);
    values = take(packs_values ? round_up(form.value_dim, kStrip) * kTileKeys : 0);
    sorted = take(call_.plan.top_k);
    runs = take(runs_);
  }

 private:
  const Call& call_;
  int64_t rows_ = 0, tile_rows_ = 0, runs_ = 0;
  bool packs_ = false;
};

// Merges a job's parts and writes its results.
template <class T> class Totals {
 public:
  Totals(const Call& call, float* memory, const Workspace<T>& at)
      : call_(call), total_(memory + at.total, call.width), part_(memory + at.part, call.width) {}

  // `add(keys, softmax)` merges the tiles of one part into a softmax.
  template <class Add> void finish(const Job& job, Add add) const {
    const Range parts = units_of(job.keys, kPartKeys);
    for (int64_t part = parts.first; part < parts.last; part++) {
      const Softmax& softmax = part == parts.first ? total_ : part_;
      softmax.clear(job.all_rows());
      add(job.keys & keys_of({part, part + 1}, kPartKeys), softmax);
      if (part != parts.first) total_.merge(part_, job.all_rows());
    }
    const Plan& plan = call_.plan;
    const int64_t size = plan.cache.value_dim, first_row = call_.batch[job.sequence].first_row;
    call_.for_each_row(job.heads, job.rows, [&](int64_t row, int64_t token, int64_t head) {
      call_.with_row_type<T>([&](auto type) {
        const int64_t place = (first_row + token) * plan.heads + head;
        total_.finish(row, plan.sinks ? float(plan.sinks[head] * kLog2E) : -kInf,
                      static_cast<decltype(type)*>(call_.out) + place * size, size,
                      call_.lse ? call_.lse + place : nullptr);
      });
    });
  }

 private:
  const Call& call_;
  const Softmax total_, part_;
};

template <class T> class Worker {
 public:
  // `walk` is the keys that this thread takes in a row. `dim_offsets` are those of one key's elements.
  Worker(const Call& call, const Job& job, Range walk, float* memory, const Workspace<T>& at,
         const int64_t* dim_offsets)
      : call_(call),
        job_(job),
        walk_(walk),
        size_(call.plan.cache.head_dim),
        steps_(ceil_div(size_, kDepth)),
        scale_(call.plan.softcap ? call.plan.scale / call.plan.softcap : call.plan.scale * kLog2E),
        few_rows_(job.rows.size() <= kFewRows),
        direct_k_(few_rows_ && Pages<T>::keys_are_direct(call.plan.cache, call.cache.k, call.run)),
        direct_v_(few_rows_ && Pages<T>::values_are_direct(call.plan.cache, call.cache.v)),
        dim_offsets_(dim_offsets),
        queries_(reinterpret_cast<Word*>(memory + at.queries)),
        scores_(memory + at.scores),
        packed_k_(Strips<Word>::packed(reinterpret_cast<Word*>(memory + at.keys), steps_)),
        packed_v_(Strips<Word>::packed(reinterpret_cast<Word*>(memory + at.values), kTileKeys / kDepth)),
        tile_(memory + at.tile, call.width),
        k_(call.plan.cache, call.cache.k, key_map(memory + at.runs), job.heads),
        v_(call.plan.cache.of_values(), call.cache.v, key_map(memory + at.runs), job.heads),
        stage_keys_(job.heads.size() > 1 ? kSliceKeys : kIsCode<T> ? kTileKeys : 2 * kSliceKeys) {
    const Sequence sequence = call.batch[job.sequence];
    if (call.plan.top_k) {
      int32_t* const lists = reinterpret_cast<int32_t*>(memory);
      const int64_t token = job.rows.first / call.group;
      walk_ = walk & call.choose(sequence, token, job.heads.first, lists + at.sorted, lists + at.runs);
    }
    const int64_t first = walk_.first / stage_keys_ * stage_keys_;
    if (few_rows_) list(k_, {first, first + stage_keys_}).fetch_now();
    call.for_each_row(job.heads, job.rows, [&](int64_t row, int64_t token, int64_t head) {
      call.with_row_type<T>([&](auto type) {
        take_query(call.q.at<decltype(type)>(sequence.first_row + token, head), queries_ + row * call.query_width);
      });
      seen_[row] = call.plan.top_k ? walk_ : call.seen(sequence, {token, token + 1});
    });
  }

  // Merges the softmax of each tile of `keys` into `softmax`.
  void attend(Range keys, const Softmax& softmax) {
    keys = keys & walk_;
    if (keys.size() <= 0) return;
    for (origin_ = keys.first / kTileKeys * kTileKeys; origin_ < keys.last; origin_ += kTileKeys) {
      keys_ = keys & Range{origin_, origin_ + kTileKeys};
      if (!direct_k_) k_.locate(keys_);
      v_.locate(keys_);
      if constexpr (kIsCode<T>) {
        const Range next = walk_ & Range{origin_ + kTileKeys, origin_ + 2 * kTileKeys};
        k_.fetch_scales(next);
        v_.fetch_scales(next);
        k_scales_.head = v_scales_.head = -1;
      }
      if (few_rows_) stream_tile(softmax);
      else pack_tile(softmax);
    }
  }

 private:
  using Word = WordOf<T>;
  static constexpr int64_t kDepth = Pages<T>::kDepth, kColumns = Pages<T>::kColumns;

  // Some rows of one KV head, and where they start in the tile's scores and softmax.
  struct Block {
    int64_t head;
    Range rows;
    int64_t place;
  };

  // One head's scales for the tile in hand. Those beside the job's keys hold anything, and no row sees them.
  struct TileScales {
    int64_t head;
    float values[kIsCode<T> ? kTileKeys : 1] = {};
  };

  KeyMap key_map(const float* runs) const {
    const int32_t* const chosen = call_.plan.top_k ? reinterpret_cast<const int32_t*>(runs) : nullptr;
    return {call_.block_table + job_.sequence * call_.table_width, chosen, call_.run};
  }

  template <class Row> HAL_INLINE void take_query(const Row* q, Word* to) const {
    if constexpr (kDepth == 2) {  // scaling it would round it, so the scores are scaled instead
      write(to + steps_ - 1, Word{});
      std::memcpy(to, q, size_ * sizeof(Row));
    } else {
      for (int64_t i = 0; i < size_; i += kLanes) store(to + i, load(q + i, size_ - i) * scale_);
    }
  }

  static Range whole_steps(Range keys) { return {keys.first / kColumns * kColumns, round_up(keys.last, kColumns)}; }

  Ahead list(const Pages<T>& pages, Range keys) {
    pages.list(keys & walk_, ahead_);
    return ahead_.take();
  }

  // Few rows wait on memory, so they read it in its own order: the tile's slices of K, then of V, each for all heads.
  void stream_tile(const Softmax& softmax) {
    for_each_slice(k_, direct_k_ ? stage_keys_ : kSliceKeys, [&](const Block& block, Range keys, Ahead ahead) {
      if (direct_k_) return score_in_place(block, whole_steps(keys), ahead);
      const int64_t origin = keys.first / kSliceKeys * kSliceKeys;
      k_.pack_keys(keys, block.head, origin, packed_k_);
      score_packed(block, whole_steps(keys), origin, ahead);
    });
    weigh({0, job_.all_rows()}, whole_steps(keys_));
    for_each_slice(v_, stage_keys_, [&](const Block& block, Range keys, Ahead ahead) {
      if (!direct_v_) v_.pack_values(keys, block.head, packed_v_);
      add_values(block, keys, keys.first == keys_.first, ahead);
    });
    softmax.merge(tile_, job_.all_rows());
  }

  // Calls `body(block, keys, ahead)` for each slice and head. The calls of one stage share the fetching of the next.
  template <class Body> HAL_INLINE void for_each_slice(const Pages<T>& pages, int64_t slice_keys, Body body) {
    const int64_t heads = job_.heads.size(), rows = job_.rows.size(), end = origin_ + kTileKeys;
    for (int64_t stage = origin_; stage < end; stage += stage_keys_) {
      const bool turns_to_values = &pages == &k_ && stage + stage_keys_ == end;
      const int64_t next = turns_to_values ? origin_ : stage + stage_keys_;
      const Ahead ahead = list(turns_to_values ? v_ : next == end ? k_ : pages, {next, next + stage_keys_});
      const Range keys = keys_ & Range{stage, stage + stage_keys_}, slices = units_of(keys, slice_keys);
      if (keys.size() <= 0) {
        ahead.fetch_now();
        continue;
      }
      for (int64_t slice = slices.first, call = 0; slice < slices.last; slice++)
        for (int64_t i = 0; i < heads; i++)
          body(Block{job_.heads.first + i, {i * rows, (i + 1) * rows}, i * rows},
               keys & keys_of({slice, slice + 1}, slice_keys), ahead.share(call++, slices.size() * heads));
    }
  }

  // Many rows share a packed tile. It stays in L2, while they go through a few at a time and their scores stay in L1.
  void pack_tile(const Softmax& softmax) {
    const int64_t head = job_.heads.first;
    k_.pack_keys(keys_, head, origin_, packed_k_);
    v_.pack_values(keys_, head, packed_v_);
    const Range next{origin_ + kTileKeys, origin_ + 2 * kTileKeys};
    k_.list(next & walk_, ahead_);
    const Ahead next_tile = list(v_, next);
    for (int64_t first = 0; first < job_.rows.size(); first += kTileRows) {
      const Block block{head, {first, std::min(first + kTileRows, job_.rows.size())}, 0};
      const Range seen = keys_ & Range{seen_[first].first, seen_[block.rows.last - 1].last};
      if (seen.size() <= 0) continue;
      const Ahead ahead = next_tile.share(first / kTileRows, ceil_div(job_.rows.size(), kTileRows));
      score_packed(block, whole_steps(seen), origin_, ahead.share(0, 2));
      weigh(block.rows, whole_steps(seen));
      add_values(block, seen, true, ahead.share(1, 2));
      softmax.from(first).merge(tile_, block.rows.size());
    }
  }

  Strips<float> scores_at(const Block& block, int64_t key) const {
    return {scores_ + block.place * kTileKeys + (key - origin_), kTileKeys};
  }

  void score_in_place(const Block& block, Range span, Ahead ahead) const {
    const int64_t stride = call_.query_width;
    k_.for_each_run(span, [&](Range run) {
      multiply({block.rows.size(), run.size(), steps_}, queries_ + block.rows.first * stride, stride,
               ScatteredRows<T>{k_.at(run.first, block.head), dim_offsets_}, scores_at(block, run.first), 0,
               ahead.part(run.first - span.first, run.last - span.first, span.size()));
    });
  }

  // `origin` is the key in the first packed column.
  void score_packed(const Block& block, Range span, int64_t origin, Ahead ahead) const {
    const int64_t column = (span.first - origin) / kStrip * kStrip, stride = call_.query_width;
    multiply({block.rows.size(), span.last - origin - column, steps_}, queries_ + block.rows.first * stride, stride,
             packed_k_.from(0, column), scores_at(block, origin + column), 0, ahead);
  }

  // Multiplies the scores or weights of `rows` by their keys' scales.
  void apply_scales(const Pages<T>& pages, TileScales& scales, Range rows, Range span) const {
    for (int64_t place = 0; place < rows.size(); place++) {
      const int64_t head = job_.heads.first + (job_.heads.size() > 1 ? place / job_.rows.size() : 0);
      if (std::exchange(scales.head, head) != head) pages.copy_scales(keys_, head, scales.values);
      float* const scores = scores_ + place * kTileKeys;
      for (int64_t i = span.first; i < span.last; i += kLanes)
        store(scores + i, load(scores + i) * load(scales.values + i));
    }
  }

  void weigh(Range rows, Range keys) {
    const Range span = keys - origin_;
    const Softmax tile = tile_;
    const float cap = float(call_.plan.softcap * kLog2E), scale = scale_;
    if constexpr (kIsCode<T>) apply_scales(k_, k_scales_, rows, span);
    for (int64_t place = 0; place < rows.size(); place++) {
      float* const scores = scores_ + place * kTileKeys;
      for (int64_t i = span.first; kDepth == 2 && i < span.last; i += kLanes)
        store(scores + i, load(scores + i) * scale);
      for (int64_t i = span.first; cap && i < span.last; i += kLanes) store(scores + i, tanh(load(scores + i)) * cap);
      tile.admit(place, scores, span, (seen_[rows.first + place] & keys_) - origin_);
    }
    for (int64_t place = 0; place < rows.size(); place++) tile.weigh<Word>(place, scores_ + place * kTileKeys, span);
    if constexpr (kIsCode<T>) apply_scales(v_, v_scales_, rows, span);
  }

  // A row reads only the values that it sees: a weight of zero would not hide a NaN. Each adds them in the keys' order,
  // alone at the fringes, and with the other rows in the whole steps that they all see.
  void add_values(const Block& block, Range keys, bool is_first, Ahead ahead) const {
    const Range rows = block.rows, by_all = keys & Range{seen_[rows.last - 1].first, seen_[rows.first].last};
    const int64_t start = std::min(round_up(by_all.first, kDepth), keys.last);
    const int64_t end = std::max(start, by_all.last / kDepth * kDepth);
    const bool overwrites = is_first && start == keys.first && start < end;
    if (is_first && !overwrites) tile_.from(block.place).clear_values(rows.size());
    if (keys.first < start) add_by_row(block, {keys.first, start});
    add(block, {start, end}, overwrites ? 0 : 1, ahead);
    if (end < keys.last) add_by_row(block, {end, keys.last});
  }

  void add_by_row(const Block& block, Range fringe) const {
    for (int64_t row = block.rows.first; row < block.rows.last; row++) {
      const Block one{block.head, {row, row + 1}, block.place + row - block.rows.first};
      const Range keys = fringe & seen_[row];
      if (keys.size() <= 0) continue;
      if (keys.first % kDepth) add_half(one, keys.first);
      add(one, {round_up(keys.first, kDepth), keys.last / kDepth * kDepth}, 1, {});
      if (keys.last % kDepth) add_half(one, keys.last - 1);
    }
  }

  const Word* weights_at(const Block& block, int64_t key) const {
    return reinterpret_cast<const Word*>(scores_) + block.place * kTileKeys + (key - origin_) / kDepth;
  }

  void add(const Block& block, Range keys, float keep, Ahead ahead) const {
    if (keys.size() <= 0) return;
    const Shape shape{block.rows.size(), call_.width, keys.size() / kDepth};
    const Word* const weights = weights_at(block, keys.first);
    const Strips<float> sums{tile_.values(block.place), tile_.stride()};
    if (direct_v_) multiply(shape, weights, kTileKeys, v_.rows(keys.first, block.head), sums, keep, ahead);
    else multiply(shape, weights, kTileKeys, packed_v_.from((keys.first - origin_) / kDepth), sums, keep, ahead);
  }

  // The step of one row that sees only one key of a pair: zeros stand for the other's value.
  void add_half(const Block& row, int64_t key) const {
    const UVec weights = UVec{} + read<uint32_t>(weights_at(row, key));
    float* const sums = tile_.values(row.place);
    for (int64_t d = 0; d < call_.width; d += kLanes)
      store(sums + d, dot_bf16(load(sums + d), weights, UVec(v_.load_dims(key, row.head, d)) >> (key % 2 ? 0 : 16)));
  }

  const Call& call_;
  const Job job_;
  Range walk_;
  const int64_t size_, steps_;
  const float scale_;
  const bool few_rows_, direct_k_, direct_v_;
  const int64_t* const dim_offsets_;
  Word* const queries_;
  float* const scores_;
  const Strips<Word> packed_k_, packed_v_;
  const Softmax tile_;
  Pages<T> k_, v_;
  TileScales k_scales_, v_scales_;
  const int64_t stage_keys_;  // how far fetching runs ahead of reading
  AheadList ahead_;
  int64_t origin_;  // of the tile in hand
  Range keys_;      // the job's keys in that tile
  Range seen_[kMostRows];
};

}  // namespace hal::attention

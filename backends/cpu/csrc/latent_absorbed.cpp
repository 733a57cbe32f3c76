// The absorbed form of latent attention, for decode, short chunks, chosen keys and the bare form.
//
// A chunk of tokens takes three steps: the keys' up-projection goes onto the queries; each token's heads attend to the
// latents themselves; and the sums go through the values' up-projection. A job is some heads of one token, so it reads
// only keys that all its queries see. The jobs' keys are laid end to end and cut into equal tasks.
#include "latent_call.h"

namespace hal::latent {
namespace {

constexpr int64_t kMostJobHeads = 128;
// A task with fewer keys spends too long on packing its queries and merging its sums, so heads are shared out instead.
constexpr int64_t kFewestTaskKeys = 256;
constexpr int64_t kChunkBytes = 16 << 20;
// The keys' up-projection is packed this many rows at a time. Few stay in L1; more save reloading the sums.
constexpr int64_t up_rows(int64_t tokens) { return tokens <= 4 ? 16 : 64; }

struct Token {
  int64_t sequence, row, visible;
  Range keys;  // rows of the cache, or places in the token's indices
};

// The part of a job that one task does.
struct Piece {
  int64_t token, first_head;
  Range keys;
  int64_t sums;  // which of the chunk's sums it writes
};

// How the jobs of some tokens are cut.
struct Cut {
  int64_t job_heads, groups, all_keys, tasks;

  Cut(const Plan& plan, const Token* tokens, int64_t count, int64_t threads) {
    int64_t keys = 0;
    for (int64_t t = 0; t < count; t++) keys += tokens[t].keys.size();
    for (groups = ceil_div(plan.heads, kMostJobHeads);; groups *= 2) {
      job_heads = round_up(ceil_div(plan.heads, groups), kLanes);
      if (job_heads <= 16 || keys * groups >= threads * kFewestTaskKeys) break;
    }
    groups = ceil_div(plan.heads, job_heads);
    all_keys = keys * groups;
    // More than one round lets a thread that was held up do less.
    const int64_t rounds = threads == 1 ? 1 : std::clamp<int64_t>(all_keys / (threads * 4 * kFewestTaskKeys), 1, 8);
    tasks = std::min(threads * rounds, ceil_div(all_keys, 16));
  }
};

template <class Word> class Chunk {
 public:
  Chunk(const Call& call, const Token* tokens, int64_t count, int64_t threads)
      : call_(call), plan_(call.plan), tokens_(tokens), count_(count), threads_(threads),
        cut_(plan_, tokens, count, threads), latent_words_(words_for<Word>(plan_.latent_dim)),
        key_words_(latent_words_ + words_for<Word>(plan_.rotary_dim)),
        slices_(threads == 1 ? 1 : std::min(ceil_div(8 * threads, plan_.heads), ceil_div(plan_.latent_dim, 64))),
        project_(plan_.up, plan_.cache.dtype) {}

  Status run() {
    const int64_t jobs = count_ * cut_.groups, most_pieces = jobs + cut_.tasks;
    Arena one_sum;
    Sums(one_sum, cut_.job_heads, plan_.latent_dim);
    sum_floats_ = one_sum.floats();
    const int64_t thread_floats = std::max({floats_of<AbsorbScratch>(), floats_of<AttendScratch>(),
                                            floats_of<FinishScratch>()});
    auto lay_out = [&](Arena& arena) {
      pieces_ = arena.take<Piece>(most_pieces);
      job_starts_ = arena.take<int64_t>(jobs + 1);
      task_starts_ = arena.take<int64_t>(cut_.tasks + 1);
      absorbed_ = arena.take<Word>(call_.is_bare() ? 0 : count_ * plan_.heads * latent_words_);
      sums_ = arena.take<float>((most_pieces + cut_.tasks) * sum_floats_);
      return arena.take<float>(threads_ * thread_floats);
    };
    Arena sizes;
    lay_out(sizes);
    const Scratch<float> memory(sizes.floats());
    if (!memory) return kOutOfMemory;
    Arena arena(memory);
    float* const own = lay_out(arena);
    cut_pieces();

    auto step = [&](int64_t tasks, void (Chunk::*body)(int64_t, Arena&) const) {
      parallel_for(threads_, tasks, [&](int64_t task, int64_t thread) {
        Arena scratch(own + thread * thread_floats);
        (this->*body)(task, scratch);
      });
    };
    if (!call_.is_bare()) step(plan_.heads * slices_, &Chunk::absorb);
    step(cut_.tasks, &Chunk::attend);
    step(call_.is_bare() ? plan_.heads : plan_.heads * slices_, &Chunk::finish);
    return kOk;
  }

 private:
  static constexpr int64_t kDepth = kWordDepth<Word>;

  struct AbsorbScratch {
    int64_t stride, sum_stride;
    Word* queries;
    float* sums;
    Strips<Word> up;

    AbsorbScratch(const Chunk& chunk, Arena& arena)
        : stride(spread(words_for<Word>(chunk.plan_.head_dim))), sum_stride(spread(chunk.plan_.latent_dim)),
          queries(arena.take<Word>(chunk.count_ * stride)), sums(arena.take<float>(chunk.count_ * sum_stride)),
          up(arena.take_strips<Word>(up_rows(chunk.count_) / kDepth, chunk.plan_.latent_dim)) {}
  };

  struct AttendScratch {
    Word* rows;
    Strips<Word> queries;
    Tile<Word> tile;
    BlockSoftmax<Word> softmax;

    AttendScratch(const Chunk& chunk, Arena& arena)
        : rows(arena.take<Word>(kLanes * chunk.key_words_)),
          queries(arena.take_strips<Word>(chunk.key_words_, chunk.cut_.job_heads)),
          tile(arena, chunk.key_words_, chunk.plan_.latent_dim), softmax(arena, chunk.call_.scale) {}
  };

  struct FinishScratch {
    int64_t stride;
    float* merged;
    Input* inputs;
    Products products;

    FinishScratch(const Chunk& chunk, Arena& arena)
        : stride(round_up(chunk.plan_.latent_dim, 64) + 16), merged(arena.take<float>(chunk.count_ * stride)),
          inputs(arena.take<Input>(chunk.count_)) {
      const int64_t width = round_up(std::min(chunk.plan_.value_dim, kMaxRows), 16) + 16;
      products = {arena.take<float>(chunk.count_ * width), width};
    }
  };

  template <class Parts> int64_t floats_of() const {
    Arena arena;
    Parts(*this, arena);
    return arena.floats();
  }

  Sums sums_of(int64_t piece) const {
    Arena arena(sums_ + pieces_[piece].sums * sum_floats_);
    return {arena, cut_.job_heads, plan_.latent_dim};
  }

  // One of the `slices_` parts of `size` elements, in whole units.
  Range slice(int64_t task, int64_t size, int64_t unit) const {
    auto edge = [&](int64_t i) { return std::min(ceil_div(size, unit) * i / slices_ * unit, size); };
    return {edge(task % slices_), edge(task % slices_ + 1)};
  }

  Range pieces_of(int64_t token, int64_t head) const {
    const int64_t job = token * cut_.groups + head / cut_.job_heads;
    return {job_starts_[job], job_starts_[job + 1]};
  }
  // With nothing to merge or project, a task writes the result itself, from sums that it reuses and so keeps in cache.
  bool ends_in_its_task(int64_t token, int64_t head) const {
    return call_.is_bare() && pieces_of(token, head).size() == 1;
  }

  void cut_pieces() {
    int64_t pieces = 0, task = 0, done = 0;
    job_starts_[0] = task_starts_[0] = 0;
    for (int64_t job = 0; job < count_ * cut_.groups; job++) {
      const int64_t token = job / cut_.groups, first_head = job % cut_.groups * cut_.job_heads, first_task = task;
      for (Range left = tokens_[token].keys; left.size() > 0; pieces++) {
        const int64_t end = (task + 1) * cut_.all_keys / cut_.tasks, keys = std::min(left.size(), end - done);
        pieces_[pieces] = {token, first_head, {left.first, left.first + keys}, cut_.tasks + pieces};
        left.first += keys;
        if ((done += keys) == end) task_starts_[++task] = pieces + 1;
      }
      job_starts_[job + 1] = pieces;
      if (ends_in_its_task(token, first_head)) pieces_[pieces - 1].sums = first_task;
    }
  }

  // Takes one head of every token into the latent space.
  void absorb(int64_t task, Arena& arena) const {
    const AbsorbScratch scratch(*this, arena);
    const int64_t head = task / slices_, size = plan_.head_dim;
    const Range columns = slice(task, plan_.latent_dim, 64);
    const Stack& up = plan_.up.codes;
    count_work(count_ * size * columns.size());
    for (int64_t t = 0; t < count_; t++)
      call_.query(tokens_[t].row, head, 0, size).write_words(scratch.queries + t * scratch.stride);
    for (int64_t first = 0; first < size; first += up_rows(count_)) {
      const int64_t rows = std::min(up_rows(count_), size - first);
      with_float_type(up.dtype, [&](auto type) {
        const auto* const from = reinterpret_cast<const decltype(type)*>(up.row(0, call_.first_up_row(head) + first));
        pack_steps<8>(from + columns.first, up.row_stride, rows, columns.size(), scratch.up);
      });
      multiply({count_, round_up(columns.size(), kLanes), ceil_div(rows, kDepth)}, scratch.queries + first / kDepth,
               scratch.stride, scratch.up.from(0), {scratch.sums, scratch.sum_stride}, first ? 1 : 0);
    }
    for (int64_t t = 0; t < count_; t++)
      to_words(scratch.sums + t * scratch.sum_stride, columns.size(),
               absorbed_ + (t * plan_.heads + head) * latent_words_ + columns.first / kDepth);
  }

  // Finds up to a tile of the piece's keys, and takes them off it.
  int64_t locate(Piece& piece, RowPlace* places) const {
    const Token& token = tokens_[piece.token];
    const RowTable table = call_.table(token.sequence);
    int64_t count = 0;
    for (int64_t& key = piece.keys.first; key < piece.keys.last && count < kTileKeys; key++) {
      const int64_t row = plan_.top_k ? call_.indices[token.row * call_.indices_stride + key] : key;
      if (row >= 0 && row < token.visible) places[count++] = table[row];
    }
    return count;
  }

  void attend(int64_t task, Arena& arena) const {
    const AttendScratch scratch(*this, arena);
    const Tile<Word>& tile = scratch.tile;
    RowPlace places[kTileKeys];
    AheadList upcoming;
    for (int64_t index = task_starts_[task]; index < task_starts_[task + 1]; index++) {
      Piece piece = pieces_[index];
      const int64_t heads = std::min(cut_.job_heads, plan_.heads - piece.first_head);
      count_work(piece.keys.size() * heads * (2 * plan_.latent_dim + plan_.rotary_dim));
      pack_queries(piece, heads, scratch);
      const Sums sums = sums_of(index);
      sums.clear(heads);
      bool is_first = true;
      for (int64_t keys = locate(piece, places), next; keys; keys = next, is_first = false) {
        for (int64_t i = 0; i < keys; i++) {
          call_.latent[places[i]].write_words(tile.keys + i * tile.key_stride);
          call_.rotary[places[i]].write_words(tile.keys + i * tile.key_stride + latent_words_);
        }
        pack_steps(reinterpret_cast<const ElementOf<Word>*>(tile.keys), tile.key_stride * kDepth, keys, sums.width,
                   tile.values);
        next = locate(piece, places);
        call_.list(places, next, upcoming);
        const Ahead ahead = upcoming.take();
        for (int64_t first = 0; first < heads; first += kBlockQueries) {
          const int64_t last = std::min(first + kBlockQueries, heads);
          scratch.softmax.add(scratch.queries.from(0, first), last - first, tile, keys, nullptr, sums.from(first),
                              is_first, ahead.part(first, last, heads));
        }
      }
      for (int64_t i = 0; ends_in_its_task(piece.token, piece.first_head) && i < heads; i++)
        call_.write_result(tokens_[piece.token].row, piece.first_head + i, sums.from(i));
    }
  }

  void pack_queries(const Piece& piece, int64_t heads, const AttendScratch& scratch) const {
    const int64_t row = tokens_[piece.token].row;
    pack_columns(heads, key_words_, scratch.rows, scratch.queries, [&](int64_t i, Word* to) {
      const int64_t head = piece.first_head + i;
      if (call_.is_bare()) call_.query(row, head, 0, plan_.latent_dim).write_words(to);
      else std::copy_n(absorbed_ + (piece.token * plan_.heads + head) * latent_words_, latent_words_, to);
      call_.query(row, head, plan_.head_dim, plan_.rotary_dim).write_words(to + latent_words_);
      return to;
    });
  }

  // Writes the weighted mean of the latents that one head of a token has seen.
  void merge(int64_t token, int64_t head, bool writes_lse, float* to) const {
    const int64_t own = head % cut_.job_heads;
    const Range pieces = pieces_of(token, head);
    float peak = -FLT_MAX, total = 0;
    for (int64_t i = pieces.first; i < pieces.last; i++) peak = std::max(peak, sums_of(i).peaks[own]);
    auto share = [&](const Sums& sums) { return weight_of(splat((sums.peaks[own] - peak) * call_.scale))[0]; };
    for (int64_t i = pieces.first; i < pieces.last; i++) total += sums_of(i).totals[own] * share(sums_of(i));
    const float factor = call_.normalize(tokens_[token].row, head, peak, total, writes_lse);

    std::fill_n(to, round_up(plan_.latent_dim, kLanes), 0.0f);
    for (int64_t i = pieces.first; i < pieces.last; i++) {
      const Sums sums = sums_of(i);
      if (sums.totals[own] == 0) continue;  // it skipped all its indices, and wrote no values
      const Vec weight = splat(share(sums) * factor);
      const float* const values = sums.from(own).values;
      for (int64_t d = 0; d < sums.width; d += kLanes) store(to + d, fma(load(values + d), weight, load(to + d)));
    }
  }

  void finish(int64_t task, Arena& arena) const {
    const FinishScratch scratch(*this, arena);
    const TokenRows out = call_.results();
    const int64_t size = plan_.value_dim;
    if (call_.is_bare()) {
      for (int64_t t = 0; t < count_; t++) {
        if (ends_in_its_task(t, task)) continue;
        merge(t, task, true, scratch.merged);
        out.write(tokens_[t].row, task * size, size, scratch.merged);
      }
      return;
    }
    const int64_t head = task / slices_, first_up_row = call_.first_up_row(head) + plan_.head_dim;
    for (int64_t t = 0; t < count_; t++) {
      merge(t, head, task % slices_ == 0, scratch.merged + t * scratch.stride);
      scratch.inputs[t] = project_.prepare(0, scratch.merged + t * scratch.stride);
    }
    for (Range rows = slice(task, size, 4); rows.size() > 0; rows.first += kMaxRows) {
      const int64_t count = std::min(rows.size(), kMaxRows);
      project_.multiply({0, first_up_row + rows.first, count}, scratch.inputs, count_, scratch.products, nullptr,
                        nullptr);
      for (int64_t t = 0; t < count_; t++)
        out.write(tokens_[t].row, head * size + rows.first, count, scratch.products[t]);
    }
  }

  const Call& call_;
  const Plan& plan_;
  const Token* const tokens_;
  const int64_t count_, threads_;
  const Cut cut_;
  const int64_t latent_words_, key_words_;
  const int64_t slices_;  // of each head's up-projections, if heads alone would be too few tasks
  const Multiplier project_;
  int64_t sum_floats_;
  Piece* pieces_;
  int64_t *job_starts_, *task_starts_;  // the first piece of each
  Word* absorbed_;                      // [token, head, word]
  float* sums_;                         // for each task, and then for each piece
};

Token find_token(const Call& call, int64_t sequence, int64_t index) {
  const int64_t row = call.batch[sequence].first_row + index;
  const Range seen = call.seen(call.batch[sequence], {index, index + 1});
  int64_t chosen = call.plan.top_k;
  while (chosen && call.indices[row * call.indices_stride + chosen - 1] < 0) chosen--;
  return {sequence, row, seen.last, call.plan.top_k ? Range{0, chosen} : seen};
}

}  // namespace

Status run_absorbed(const Call& call, int64_t threads) {
  const Plan& plan = call.plan;
  const int64_t most = std::clamp<int64_t>(kChunkBytes / (plan.heads * plan.latent_dim * 8), 1, kMaxInputs);
  Token tokens[kMaxInputs];
  int64_t count = 0, keys = 0;
  auto run_chunk = [&] {
    const int64_t work = plan.heads * plan.latent_dim * (std::exchange(keys, 0) + count * plan.head_dim);
    return with_word(plan.cache.dtype, [&](auto word) {
      return Chunk<decltype(word)>(call, tokens, std::exchange(count, 0), work < 8 * kWorthThreads ? 1 : threads).run();
    });
  };
  for (int64_t i = 0; i < call.batch.sequences; i++) {
    const Sequence sequence = call.batch[i];
    if (sequence.is_padding() || call.expands[i]) continue;
    for (int64_t token = 0; token < sequence.queries; token++) {
      tokens[count] = find_token(call, i, token);
      keys += tokens[count].keys.size();
      if (const Status status = ++count == most ? run_chunk() : kOk) return status;
    }
  }
  return count ? run_chunk() : kOk;
}

}  // namespace hal::latent

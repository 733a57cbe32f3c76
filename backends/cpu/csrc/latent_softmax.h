// The running softmax of some queries over tiles of keys, under both forms of latent attention.
//
// The queries lie in the lanes. So keys enter the product as they are stored, row by row, and a softmax needs no sum
// or maximum across lanes. Its weights are transposed on their way to the product with the values.
#pragma once

#include "attention_softmax.h"
#include "words.h"

namespace hal::latent {

// Each tile reloads the sums of values, so tiles are long. On Zen 4, 64 keys were a tenth slower.
constexpr int64_t kTileKeys = 192;
// Queries go through a tile this many at a time.
constexpr int64_t kBlockQueries = 64;

template <class Word> struct Tile {
  Word* keys;  // [key, word]
  int64_t key_words, key_stride;
  Strips<Word> values;  // [step of keys, element]

  Tile(Arena& arena, int64_t words, int64_t value_size)
      : keys(arena.take<Word>(kTileKeys * spread(words))), key_words(words), key_stride(spread(words)),
        values(arena.take_strips<Word>(kTileKeys / kWordDepth<Word>, value_size)) {}
};

// For each query: the unscaled score that weighs 1, the sum of weights, and the weighted sum of values.
struct Sums {
  float *peaks, *totals, *values;
  int64_t width, stride;

  Sums(Arena& arena, int64_t queries, int64_t value_size)
      : peaks(arena.take<float>(round_up(queries, kLanes))), totals(arena.take<float>(round_up(queries, kLanes))),
        values(arena.take<float>(queries * spread(value_size))), width(round_up(value_size, kLanes)),
        stride(spread(value_size)) {}

  Sums from(int64_t query) const {
    Sums later = *this;
    later.peaks += query, later.totals += query, later.values += query * stride;
    return later;
  }
  // The first tile overwrites the values.
  void clear(int64_t queries) const {
    std::fill_n(peaks, round_up(queries, kLanes), -FLT_MAX);  // finite, so that no -inf is taken from -inf
    std::fill_n(totals, round_up(queries, kLanes), 0.0f);
  }
};

// The keys of a tile that each query sees.
struct Mask {
  const int32_t *first, *last;
  int32_t origin;
};

template <class Word> class BlockSoftmax {
 public:
  // `scale` turns a score into a power of two.
  BlockSoftmax(Arena& arena, float scale)
      : scores_(arena.take_strips<float>(kTileKeys, kBlockQueries)),
        weights_(arena.take<Word>(kBlockQueries * kWeightStride)), scale_(scale) {}

  // Adds the first `keys` keys of a tile to the sums of `count` queries, which are the columns of `queries`.
  void add(const Strips<const Word>& queries, int64_t count, const Tile<Word>& tile, int64_t keys, const Mask* mask,
           const Sums& sums, bool is_first, Ahead ahead) const {
    multiply({keys, round_up(count, kLanes), tile.key_words}, tile.keys, tile.key_stride, queries, scores_, 0,
             ahead.share(0, 2));
    for (int64_t query = 0; query < count; query += kLanes) {
      float* const scores = scores_.at(0, query);
      if (mask) hide(scores, keys, read<IVec>(mask->first + query) - mask->origin,
                     read<IVec>(mask->last + query) - mask->origin);
      const Vec kept = weigh(scores, keys, sums.from(query), weights_ + query * kWeightStride);
      if (!is_first) rescale(sums.from(query), std::min<int64_t>(kLanes, count - query), kept);
    }
    multiply({count, sums.width, ceil_div(keys, kDepth)}, weights_, kWeightStride, tile.values.from(0),
             {sums.values, sums.stride}, is_first ? 0 : 1, ahead.share(1, 2));
  }

 private:
  static constexpr int64_t kDepth = kWordDepth<Word>, kWeightStride = spread(kTileKeys / kDepth);

  static void hide(float* scores, int64_t keys, IVec first, IVec last) {
    for (int32_t key = 0; key < keys; key++, scores += kStrip)
      store(scores, (key >= first) & (key < last) ? load(scores) : splat(-kInf));
  }

  // Writes the weights of a vector of queries as rows. Returns the factor for what they have summed so far.
  Vec weigh(float* scores, int64_t keys, const Sums& sums, Word* weights) const {
    const int64_t padded = round_up(keys, kDepth * kLanes);
    for (int64_t key = keys; key < padded; key++) store(scores + key * kStrip, splat(-kInf));
    const Vec before = load(sums.peaks), scale = splat(scale_);
    Vec highest[4] = {before, before, before, before};
    for (int64_t key = 0; key < padded; key += 4)
      HAL_UNROLL for (int i = 0; i < 4; i++) highest[i] = max(load(scores + (key + i) * kStrip), highest[i]);
    const Vec peak = max(max(highest[0], highest[1]), max(highest[2], highest[3]));

    UVec ones = UVec{} + 0x3f803f80;
    pin(ones);  // or GCC 12 for Arm loads this constant as a float16
    Vec total{};
    for (int64_t step = 0; step < padded / kDepth; step += kLanes) {
      Vec square[kLanes];
      for (int i = 0; i < kLanes; i++, scores += kDepth * kStrip) {
        square[i] = word_lanes<Word>([&](int k) { return weight_of((load(scores + k * kStrip) - peak) * scale); });
        if constexpr (kDepth == 2) total = dot_bf16(total, UVec(square[i]), ones);  // as they were rounded
        else total += square[i];
      }
      transpose(square);
      HAL_UNROLL for (int i = 0; i < kLanes; i++) write(weights + i * kWeightStride + step, square[i]);
    }
    const Vec kept = weight_of((before - peak) * scale);
    store(sums.peaks, peak);
    store(sums.totals, fma(load(sums.totals), kept, total));
    return kept;
  }

  static void rescale(const Sums sums, int64_t count, Vec kept) {
    for (int64_t query = 0; query < count; query++) {
      const float factor = kept[query];
      if (factor == 1) continue;
      float* const values = sums.values + query * sums.stride;
      for (int64_t i = 0; i < sums.width; i += kLanes) store(values + i, load(values + i) * factor);
    }
  }

  Strips<float> scores_;  // [key, query]
  Word* weights_;         // [query, step of keys]
  float scale_;
};

}  // namespace hal::latent

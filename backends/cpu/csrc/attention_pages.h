// One sequence's keys or values: found in their blocks, listed to be fetched, and packed for the product.
#pragma once

#include "attention_softmax.h"
#include "e4m3.h"
#include "kv_cache.h"
#include "vec_shuffle.h"

namespace hal {

// Keys are taken a tile at a time, and tiles start at multiples of this in the sequence.
constexpr int64_t kTileKeys = 128;
// Few rows read a tile in slices, so that what they transpose stays in L1.
constexpr int64_t kSliceKeys = 32;

// The products take an 8-bit cache's codes as they are. K's scales go onto the scores, and V's onto the weights.
template <class T> constexpr bool kIsCode = sizeof(T) == 1;

// Whether each token's heads lie together, so that memory streams only when all heads are read at once.
inline bool is_token_major(const CacheForm& form, const Pool& pool) {
  return pool.dim_stride == 1 && pool.head_stride == form.head_dim &&
         pool.token_stride == form.kv_heads * form.head_dim;
}

// Where a job's keys are. Each `run` of them lies together in one block. With `chosen`, which holds the first key of
// each run, they are a selection from the sequence, numbered as if nothing lay between them.
struct KeyMap {
  const int32_t *table, *chosen;
  int64_t run;
};

template <class T> class Pages {
 public:
  using Word = WordOf<T>;
  static constexpr int64_t kDepth = kStepDepth<T>, kColumns = kDepth * kLanes;  // that one step of the product reads

  // Whether the product can read a pool as it lies: it wants K as [dim, key] and V as [key, dim], in whole steps.
  static bool keys_are_direct(const CacheForm& form, const Pool& k, int64_t run) {
    return k.token_stride == 1 && run % kColumns == 0 && form.head_dim % kDepth == 0;
  }
  static bool values_are_direct(const CacheForm& form, const Pool& v) {
    return v.dim_stride == 1 && form.value_dim % kColumns == 0;
  }

  // `heads` are one, or all of a token-major pool.
  Pages(const CacheForm& form, const Pool& pool, const KeyMap& map, Range heads)
      : pool_(pool),
        table_(map.table),
        chosen_(map.chosen),
        heads_(heads),
        size_(form.head_dim),
        block_size_(form.block_size),
        run_(map.run) {}

  const T* at(int64_t key, int64_t head) const {
    const uint32_t index = in_sequence(key);
    return pool_.at<T>(table_[index / block_size_], index % block_size_, head);
  }

  // Calls `body(run)` for each part of `keys` that lies together in one block.
  template <class Body> HAL_INLINE void for_each_run(Range keys, Body body) const {
    int64_t end = keys.first - uint32_t(keys.first) % run_;
    for (int64_t key = keys.first; key < keys.last; key = end)
      body(Range{key, std::min(end += run_, keys.last)});
  }

  // Lists the memory of `keys`; none if no axis is contiguous.
  void list(Range keys, AheadList& to) const {
    auto add_rows = [&](const T* first, int64_t count, int64_t size, int64_t stride) {
      if ((stride - size) * int64_t(sizeof(T)) < 64) size += (count - 1) * stride, count = 1;
      for (int64_t i = 0; i < count; i++) to.add(first + i * stride, size * sizeof(T));
    };
    if (keys.size() <= 0) return;
    for_each_run(keys, [&](Range run) {
      const T* const first = at(run.first, heads_.first);
      if (pool_.dim_stride == 1) add_rows(first, run.size(), heads_.size() * size_, pool_.token_stride);
      else if (pool_.token_stride == 1) add_rows(first, size_, run.size(), pool_.dim_stride);
    });
  }

  // Finds the `keys` of one tile, which the functions below read. The tile's other keys stand for the first of them.
  void locate(Range keys) {
    const T* const base = pool_.at<T>(0, 0, 0);
    if (keys.size() < kTileKeys) std::fill_n(offsets_, kTileKeys, at(keys.first, 0) - base);
    for_each_run(keys, [&](Range run) {
      const int64_t first = at(run.first, 0) - base, stride = pool_.token_stride, count = run.size();
      int64_t* const to = offsets_ + run.first % kTileKeys;
      _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i++) to[i] = first + i * stride;
    });
  }

  // Writes what the loaded codes of `keys` are to be multiplied by, at the keys' places in their tile.
  void copy_scales(Range keys, int64_t head, float* tile) const {
    constexpr float kFactor = std::is_same_v<T, e4m3> ? kE4M3Factor : 1;
    const int64_t stride = pool_.scales.token_stride;
    for_each_run(keys, [&](Range run) {
      const float* const from = scales_at(run.first, head);
      float* const to = tile + uint64_t(run.first) % kTileKeys;
      int64_t i = 0;
      for (; stride <= 1 && i + kLanes <= run.size(); i += kLanes)
        store(to + i, (stride ? load(from + i) : splat(*from)) * kFactor);
      for (; i < run.size(); i++) to[i] = from[i * stride] * kFactor;
    });
  }

  // A block's scales are too few for the processor to see a stream in them.
  void fetch_scales(Range keys) const {
    if (pool_.scales.token_stride != 1) return;
    for (int64_t head = heads_.first; head < heads_.last; head++)
      for_each_run(keys, [&](Range run) { prefetch(scales_at(run.first, head), run.size() * sizeof(float)); });
  }

  // [key - first, dim]
  ScatteredRows<T> rows(int64_t first, int64_t head) const {
    return {pool_.at<T>(0, 0, head), offsets_ + uint64_t(first) % kTileKeys};
  }

  // A vector of one key's elements from `dim` on, with zeros past the end.
  HAL_INLINE Vec load_dims(int64_t key, int64_t head, int64_t dim) const {
    const ScatteredRows<T> found = rows(key, head);
    const T* const from = found.data + found.offsets[0];
    if (pool_.dim_stride == 1 && dim + kLanes <= size_) return widen(from + dim);
    auto element = [&](int64_t i) { return from[(dim + i) * pool_.dim_stride]; };
    return gather(std::min<int64_t>(kLanes, size_ - dim), element);
  }

  // Writes [dim, key - origin] in words, from the start of a strip. The columns beside `keys` hold anything.
  void pack_keys(Range keys, int64_t head, int64_t origin, const Strips<Word> to) const {
    const int64_t size = size_, stride = pool_.dim_stride, words = ceil_div(size, kDepth);
    const bool whole_vectors = pool_.token_stride == 1 && run_ % kLanes == 0;
    const int64_t first = origin + (keys.first - origin) / kStrip * kStrip;
    for (int64_t key = first; key < round_up(keys.last, kColumns); key += kLanes) {
      Word* const out = to.at(0, key - origin);
      const ScatteredRows<T> from = rows(key, head);
      auto pack_from = [&](int64_t word, auto load_dim) {
        for (; word < words; word++) write(out + word * kStrip, make_words(word, size, load_dim));
      };
      if (key + kLanes <= keys.first || key >= keys.last) {
        pack_from(0, [](int64_t) { return Vec{}; });
      } else if (whole_vectors) {
        pack_from(0, [data = at(key, head), stride](int64_t d) { return widen(data + d * stride); });
      } else {
        pack_from(stride == 1 ? transpose_keys(from, size, out) : 0, [&](int64_t d) {
          return gather(kLanes, [&](int64_t i) { return from.data[from.offsets[i] + d * stride]; });
        });
      }
    }
  }

  // Writes [key, dim] of the tile in words, with zeros up to a whole vector.
  void pack_values(Range keys, int64_t head, const Strips<Word> to) const {
    const int64_t size = size_, whole = pool_.dim_stride == 1 ? size / kLanes * kLanes : 0;
    for (int64_t key = keys.first / kDepth * kDepth; key < keys.last; key += kDepth) {
      const int64_t row = uint64_t(key) % kTileKeys / kDepth;
      const ScatteredRows<T> found = rows(key, head);
      const T* const from[] = {found.data + found.offsets[0], found.data + found.offsets[kDepth - 1]};
      for (int64_t d = 0; d < whole; d += kLanes)
        write(to.at(row, d), make_words(0, kDepth, [&](int64_t i) { return widen(from[i] + d); }));
      for (int64_t d = whole; d < size; d += kLanes)
        write(to.at(row, d), make_words(0, kDepth, [&](int64_t i) { return load_dims(key + i, head, d); }));
    }
  }

 private:
  HAL_INLINE uint32_t in_sequence(uint32_t key) const { return chosen_ ? chosen_[key / run_] + key % run_ : key; }

  const float* scales_at(int64_t key, int64_t head) const {
    const uint32_t index = in_sequence(key);
    return pool_.scales.at(table_[index / block_size_], index % block_size_, head);
  }

  template <class Element> __attribute__((noinline)) static Vec gather(int64_t count, Element element) {
    T lanes[kLanes] = {};
    for (int64_t i = 0; i < count; i++) lanes[i] = element(i);
    return load(lanes);
  }

  // One step's vector of words, from `load_row(i)` for its rows below `rows`.
  template <class Load> HAL_INLINE static Vec make_words(int64_t step, int64_t rows, Load load_row) {
    if constexpr (kDepth == 1) return load_row(step);
    else return Vec(UVec(load_row(2 * step)) >> 16 | (2 * step + 1 < rows ? UVec(load_row(2 * step + 1)) : UVec{}));
  }

  // Transposes a vector of keys in whole squares, and returns how many words of each that was.
  static int64_t transpose_keys(const ScatteredRows<T> from, int64_t size, Word* out) {
    int64_t d = 0;
    Vec square[kLanes];
    // Two bfloat16 cross over in one lane, which halves the shuffling.
    for (; std::is_same_v<T, bf16> && d + 2 * kLanes <= size; d += 2 * kLanes) {
      HAL_UNROLL for (int i = 0; i < kLanes; i++) square[i] = read<Vec>(from.data + d + from.offsets[i]);
      transpose(square);
      Word* const to = out + d / kDepth * kStrip;
      HAL_UNROLL for (int i = 0; i < kLanes; i++) {
        if constexpr (kDepth == 2) {
          write(to + i * kStrip, square[i]);
        } else {
          write(to + 2 * i * kStrip, UVec(square[i]) << 16);
          write(to + (2 * i + 1) * kStrip, UVec(square[i]) & 0xffff0000u);
        }
      }
    }
    for (; kDepth == 1 && d + kLanes <= size; d += kLanes) {
      HAL_UNROLL for (int i = 0; i < kLanes; i++) square[i] = widen(from.data + d + from.offsets[i]);
      transpose(square);
      HAL_UNROLL for (int i = 0; i < kLanes; i++) write(out + (d + i) * kStrip, square[i]);
    }
    return d / kDepth;
  }

  const Pool pool_;
  const int32_t *const table_, *const chosen_;
  const Range heads_;
  const int64_t size_;
  const uint32_t block_size_, run_;  // narrow, because 32-bit division is much the faster on older processors
  int64_t offsets_[kTileKeys];
};

}  // namespace hal

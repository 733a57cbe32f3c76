// A paged cache with one row for each token, or for each group of tokens, as latent attention and the indexer read it.
#pragma once

#include "attention_softmax.h"
#include "kv_cache.h"
#include "token_rows.h"
#include "words.h"

namespace hal {

// Mirrored by RowForm in _plans.py.
struct RowForm {
  int64_t dtype, stored;  // as in CacheForm
  int64_t block_size, pool_ratio;

  int64_t block_rows() const { return ceil_div(block_size, pool_ratio); }
};

inline const char* head_at(const Heads& x, int64_t dtype, int64_t token, int64_t head) {
  return static_cast<const char*>(x.data) + (token * x.token_stride + head * x.head_stride) * element_size(dtype);
}

struct RowPlace {
  int64_t block, offset;
};

// One sequence's rows. A pooled row lives with the last token of its group.
class RowTable {
 public:
  RowTable(const RowForm& form, const int32_t* table)
      : table_(table), block_size_(form.block_size), ratio_(form.pool_ratio) {}

  int64_t column(int64_t row) const { return token(row) / block_size_; }
  RowPlace operator[](int64_t row) const {
    const uint32_t offset = token(row) % block_size_;
    return {table_[column(row)], ratio_ == 1 ? offset : offset / ratio_};
  }

  // Writes the places of `rows`, with one division for each block, and returns how many those are.
  int64_t locate(Range rows, RowPlace* places) const {
    for (int64_t row = rows.first; row < rows.last;) {
      RowPlace place = (*this)[row];
      const int64_t end = std::min(end_of_block(row), rows.last);
      for (; row < end; row++, place.offset++) *places++ = place;
    }
    return std::max<int64_t>(rows.size(), 0);
  }

  // The first column that holds one of `rows` and names no block, or -1.
  int64_t find_bad_column(Range rows, int64_t blocks) const {
    for (int64_t row = rows.first; row < rows.last; row = end_of_block(row))
      if (table_[column(row)] < 0 || table_[column(row)] >= blocks) return column(row);
    return -1;
  }

 private:
  uint32_t token(int64_t row) const { return uint32_t(row + 1) * ratio_ - 1; }
  int64_t end_of_block(int64_t row) const { return (column(row) + 1) * block_size_ / ratio_; }

  const int32_t* table_;
  uint32_t block_size_, ratio_;  // narrow, for the speed of division
};

// The `size` elements that each row has in one pool.
struct RowPart {
  const RowForm& form;
  const Pool& pool;
  int64_t size;

  bool has_memory() const { return !size || (pool.data && (form.stored == form.dtype || pool.scales.data)); }

  char* at(RowPlace place) const {
    const int64_t index = place.block * pool.block_stride + place.offset * pool.token_stride;
    return static_cast<char*>(pool.data) + index * element_size(form.stored);
  }
  Elements operator[](RowPlace place) const {
    const float scale = form.stored == form.dtype || !size ? 1 : *pool.scales.at(place.block, place.offset, 0);
    return {at(place), form.stored, size, pool.dim_stride, scale};
  }

  // Lists the memory of some rows, those that lie end to end as one span.
  void list(const RowPlace* places, int64_t count, AheadList& to) const {
    if (!size || pool.dim_stride != 1) return;
    for (int64_t first = 0, last; first < count; first = last) {
      for (last = first + 1; pool.token_stride == size && last < count; last++)
        if (places[last].block != places[first].block || places[last].offset != places[last - 1].offset + 1) break;
      to.add(at(places[first]), (last - first) * size * element_size(form.stored));
    }
  }
};

// A cache whose rows have one part, as the indexer's do, or two. Mirrored by RowCache in _plans.py.
struct RowCache {
  RowForm form;
  int64_t first_size, second_size;

  int check_slots(const Cache& pools, const int64_t* slots, int64_t tokens) const;
  // `slots` are those of tokens. It skips negative ones, and of two rows with one slot, the later stays.
  void store(const Cache& pools, const TokenRows& rows, const int64_t* slots, int64_t tokens) const;
};

}  // namespace hal

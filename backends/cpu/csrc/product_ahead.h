// Memory that will be wanted soon. A product fetches it a little at each step, so that waiting overlaps arithmetic.
#pragma once

#include "runtime.h"

namespace hal {

HAL_INLINE void prefetch(const void* data, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(static_cast<const char*>(data) + i, 0, 2);
  asm volatile("");  // or GCC finds that a caller which only prefetches has no effect, and drops it
}

// The addresses of chunks of memory. Whoever fetches them may read up to kSlack addresses past the last.
struct Ahead {
  static constexpr int kChunkBytes = 128, kSlack = 8;

  const uintptr_t* chunks = nullptr;
  int64_t count = 0;

  HAL_INLINE static void fetch(uintptr_t chunk) {
    __builtin_prefetch(reinterpret_cast<const void*>(chunk), 0, 2);
    __builtin_prefetch(reinterpret_cast<const void*>(chunk + 64), 0, 2);
  }
  void fetch_now() const {
    for (int64_t i = 0; i < count; i++) fetch(chunks[i]);
    asm volatile("");
  }
  // From `first` to `last` of `whole` equal shares.
  Ahead part(uint32_t first, uint32_t last, uint32_t whole) const {
    const uint32_t start = uint32_t(count) * first / whole, end = uint32_t(count) * last / whole;
    return {chunks + start, end - start};
  }
  Ahead share(uint32_t index, uint32_t whole) const { return part(index, index + 1, whole); }
};

// Lists memory as two streams that take turns. Each memory page costs a walk of the page tables and restarts the
// processor's own prefetcher; this way those waits overlap. More streams were slower on Zen 3.
class AheadList {
 public:
  // What does not fit is left out.
  void add(const void* data, int64_t bytes) {
    const int64_t count = std::min(ceil_div(bytes, Ahead::kChunkBytes), kMostChunks - chunk_count_);
    if (!count || span_count_ == kMostSpans) return;
    spans_[span_count_++] = {uintptr_t(data), count};
    chunk_count_ += count;
  }

  // All that was added since the last call, which is valid until the next.
  Ahead take() {
    const int64_t length = ceil_div(chunk_count_, kStreams), total = length * kStreams;
    if (!total) return {};
    spans_[span_count_++] = {uintptr_t(chunks_), total - chunk_count_};
    int64_t stream = 0, place = 0;
    for (int64_t i = 0; i < span_count_; i++)
      for (auto [at, left] = spans_[i]; left;) {
        const int64_t count = std::min(left, length - place);
        uintptr_t* to = chunks_ + place * kStreams + stream;
        _Pragma("GCC unroll 4") for (int64_t j = 0; j < count; j++, at += Ahead::kChunkBytes) to[j * kStreams] = at;
        left -= count;
        if ((place += count) == length) place = 0, stream++;
      }
    std::fill_n(chunks_ + total, Ahead::kSlack, uintptr_t(chunks_));
    span_count_ = chunk_count_ = 0;
    return {chunks_, total};
  }

 private:
  static constexpr int64_t kStreams = 2, kMostSpans = 256, kMostChunks = 2048;
  struct Span {
    uintptr_t first;
    int64_t chunks;
  };

  Span spans_[kMostSpans + 1];
  uintptr_t chunks_[kMostChunks + Ahead::kSlack];
  int64_t span_count_ = 0, chunk_count_ = 0;
};

}  // namespace hal

// Operands of the small matrix product, made from rows of any dtype. A word is a float, or a Pair of bfloat16.
#pragma once

#include "e4m3.h"
#include "product.h"
#include "vec_shuffle.h"

namespace hal {

template <class Word> constexpr int64_t kWordDepth = std::is_same_v<Word, Pair> ? 2 : 1;
// What a word holds.
template <class Word> using ElementOf = std::conditional_t<std::is_same_v<Word, Pair>, bf16, float>;

// The words of a row of `size` elements, in whole vectors.
template <class Word> constexpr int64_t words_for(int64_t size) {
  return round_up(ceil_div(size, kWordDepth<Word>), kLanes);
}
// A stride for rows of this many words or floats: an odd number of cache lines, so that they use every set.
constexpr int64_t spread(int64_t words) { return (ceil_div(words, 16) | 1) * 16; }

// Calls `body(Word{})` with the word in which an op of `dtype` multiplies.
template <class Body> HAL_INLINE auto with_word(int64_t dtype, Body body) {
  return dtype == kBFloat16 ? body(WordOf<bf16>{}) : body(float{});
}

template <size_t... I> HAL_INLINE Vec interleave_halves(UVec x, std::index_sequence<I...>) {
  using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
#if defined(__clang__)
  return Vec(__builtin_shufflevector(Halves(x), Halves(x), (I / 2 + I % 2 * kLanes)...));
#else
  return Vec(__builtin_shuffle(Halves(x), Halves{uint16_t(I / 2 + I % 2 * kLanes)...}));
#endif
}

// A vector of words whose i-th elements are the lanes of `element(i)`, rounded.
template <class Word, class Element> HAL_INLINE Vec word_lanes(Element element) {
  if constexpr (kWordDepth<Word> == 1) return element(0);
  else return interleave_halves(narrow_to_bf16(element(0), element(1)), std::make_index_sequence<2 * kLanes>{});
}

// Writes `words_for(size)` words: the elements, or 8-bit codes times `scale`, and then zeros.
template <class Word, class T> HAL_INLINE void to_words(const T* from, int64_t size, Word* to, float scale = 1) {
  constexpr int64_t kDepth = kWordDepth<Word>;
  auto scaled = [&](int64_t i) { return sizeof(T) == 1 ? load(from + i, size - i) * scale : load(from + i, size - i); };
  for (int64_t i = 0; i < size; i += kDepth * kLanes, to += kLanes) {
    if constexpr (kDepth == 1) write(to, scaled(i));
    else write(to, narrow_to_bf16(scaled(i), scaled(i + kLanes)));
  }
}

// `to_words` for any dtype and stride.
template <class Word>
__attribute__((noinline)) void convert_to_words(const void* data, int64_t dtype, int64_t size, int64_t stride,
                                                float scale, Word* to) {
  auto convert_from = [&](auto type, float factor) {
    constexpr int64_t kRun = 64;
    decltype(type) gathered[kRun];
    const auto* const from = static_cast<const decltype(type)*>(data);
    for (int64_t first = 0, count; first < size; first += count) {
      count = stride == 1 ? size : std::min(kRun, size - first);
      for (int64_t i = 0; stride != 1 && i < count; i++) gathered[i] = from[(first + i) * stride];
      to_words(stride == 1 ? from : gathered, count, to + first / kWordDepth<Word>, factor);
    }
  };
  if (dtype == kInt8) convert_from(int8_t{}, scale);
  else if (dtype == kE4M3) convert_from(e4m3{}, scale * kE4M3Factor);
  else with_float_type(dtype, [&](auto type) { convert_from(type, 1); });
}

// A row of elements, or of 8-bit codes with their scale.
struct Elements {
  const void* data;
  int64_t dtype, size, stride = 1;
  float scale = 1;

  template <class Word> HAL_INLINE void write_words(Word* to) const {
    if (!are_words<Word>()) return convert_to_words(data, dtype, size, stride, scale, to);
    for (int64_t i = 0; i < size / kWordDepth<Word>; i += kLanes) {
      Vec words = read<Vec>(static_cast<const Word*>(data) + i);
      pin(words);  // or GCC calls memcpy, which is slow to start
      write(to + i, words);
    }
  }

  // The row itself if it needs no converting, or else `scratch`, once its words are written there.
  template <class Word> HAL_INLINE const void* as_words(Word* scratch) const {
    if (are_words<Word>()) return data;
    write_words(scratch);
    return scratch;
  }

 private:
  template <class Word> HAL_INLINE bool are_words() const {
    return dtype == (kWordDepth<Word> == 2 ? kBFloat16 : kFloat32) && stride == 1 &&
           size % (kWordDepth<Word> * kLanes) == 0;
  }
};

// Makes `count` rows of `words` words the columns of packed strips, with zeros up to a whole vector.
// `find_row(index, room)` gives a row's address, and may write it in that room; `scratch` has room for kLanes rows.
template <class Word, class FindRow>
void pack_columns(int64_t count, int64_t words, Word* scratch, const Strips<Word>& to, FindRow find_row) {
  for (int64_t first = 0; first < count; first += kLanes) {
    const Word* rows[kLanes];
    for (int64_t i = 0; i < kLanes; i++) {
      Word* const room = scratch + i * words;
      if (first + i >= count) std::fill_n(room, words, Word{});
      rows[i] = first + i < count ? static_cast<const Word*>(find_row(first + i, room)) : room;
    }
    for (int64_t word = 0; word < words; word += kLanes) {
      Vec square[kLanes];
      HAL_UNROLL for (int i = 0; i < kLanes; i++) square[i] = read<Vec>(rows[i] + word);
      transpose(square);
      Word* const out = to.at(word, first);
      HAL_UNROLL for (int i = 0; i < kLanes; i++) write(out + i * kStrip, square[i]);
    }
  }
}

// Makes `count` rows of `size` elements the steps of `to`, with zeros up to a whole word and a whole vector. For rows
// that come from memory, it fetches those `RowsAhead` further on.
template <int RowsAhead = 0, class Word, class T>
void pack_steps(const T* from, int64_t stride, int64_t count, int64_t size, const Strips<Word> to) {
  constexpr int64_t kDepth = kWordDepth<Word>;
  for (int64_t row = 0; row < count; row += kDepth, from += kDepth * stride) {
    auto words = [&](auto load_row) {
      if constexpr (kDepth == 2 && std::is_same_v<T, bf16>) return Vec(UVec(load_row(0)) >> 16 | UVec(load_row(1)));
      else return word_lanes<Word>(load_row);
    };
    int64_t d = 0;
    for (Word* out = to.at(row / kDepth, 0); row + kDepth <= count && d + kStrip <= size;
         d += kStrip, out += to.strip_stride) {
      for (int i = 0; RowsAhead && i < kDepth; i++) prefetch(from + (RowsAhead + i) * stride + d, kStrip * sizeof(T));
      HAL_UNROLL for (int v = 0; v < kStrip; v += kLanes)
        write(out + v, words([&](int i) { return load(from + i * stride + d + v); }));
    }
    for (; d < size; d += kLanes)
      write(to.at(row / kDepth, d),
            words([&](int i) { return row + i < count ? load(from + i * stride + d, size - d) : Vec{}; }));
  }
}

// Hands out the parts of one thread's scratch. With no memory it only adds up their sizes.
class Arena {
 public:
  explicit Arena(float* memory = nullptr) : memory_(memory) {}

  template <class T> T* take(int64_t count) {
    const int64_t start = std::exchange(floats_, floats_ + round_up(ceil_div(count * sizeof(T), sizeof(float)), 16));
    return memory_ ? reinterpret_cast<T*>(memory_ + start) : nullptr;
  }
  template <class Word> Strips<Word> take_strips(int64_t rows, int64_t columns) {
    const int64_t strip = rows * kStrip + 16;  // the spare line puts the strips' rows in different sets
    return {take<Word>(ceil_div(columns, kStrip) * strip), kStrip, strip};
  }
  int64_t floats() const { return floats_; }

 private:
  float* memory_;
  int64_t floats_ = 0;
};

}  // namespace hal

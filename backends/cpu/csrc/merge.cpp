// Attention over two sets of keys, from the results and the log-sum-exp of each.
#include "kv_cache.h"
#include "token_rows.h"

namespace hal {

// Mirrored by Merge in _plans.py.
struct Merge {
  int64_t dtype, heads, size;
};

namespace {

// Returns the log-sum-exp. An empty part is not read: a weight of zero would not hide a NaN.
template <class T>
float merge_head(const T* first, float first_lse, const T* second, float second_lse, T* out, int64_t size) {
  if (first_lse < second_lse) std::swap(first, second), std::swap(first_lse, second_lse);
  if (second_lse == -kInf) {
    if (first_lse == -kInf) std::fill_n(out, size, T{});
    else std::copy_n(first, size, out);
    return first_lse;
  }
  const float ratio = __builtin_expf(second_lse - first_lse), high = 1 / (1 + ratio), low = ratio * high;
  for (int64_t i = 0; i < size; i += kLanes)
    store(out + i, fma(load(second + i, size - i), splat(low), load(first + i, size - i) * high), size - i);
  return first_lse + __builtin_logf(1 + ratio);
}

}  // namespace

HAL_EXPORT int hal_merge(const Merge* plan, int64_t tokens, const void* out1, int64_t row1, int64_t column1,
                         const float* lse1, int64_t lse_row1, const void* out2, int64_t row2, int64_t column2,
                         const float* lse2, int64_t lse_row2, void* out, float* lse, int64_t threads) {
  if (!out1 || !out2 || !lse1 || !lse2 || !out || !lse) return kNoMemory;
  const Heads first{out1, row1, column1}, second{out2, row2, column2};
  const int64_t heads = plan->heads, size = plan->size;
  with_float_type(plan->dtype, [&](auto type) {
    using T = decltype(type);
    for_each_row(threads, tokens, heads * size, [&](int64_t t, int64_t) {
      for (int64_t head = 0, place = t * heads; head < heads; head++, place++)
        lse[place] = merge_head(first.at<T>(t, head), lse1[t * lse_row1 + head], second.at<T>(t, head),
                                lse2[t * lse_row2 + head], static_cast<T*>(out) + place * size, size);
    });
  });
  return kOk;
}

}  // namespace hal

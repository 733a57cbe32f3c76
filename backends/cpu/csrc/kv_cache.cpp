#include "kv_cache.h"

#include "e4m3.h"
#include "vec_math.h"
#include "vec_shuffle.h"

namespace hal {
namespace {

constexpr int64_t kElementsWorthThreads = 16384;

// The tokens that fill a vector when each gives one element.
template <class T> constexpr int64_t kRun = sizeof(Vec) / sizeof(T);

// Whether the slots start with a whole run, side by side in one block.
template <class T> bool is_run(const int64_t* slots, int64_t tokens, int64_t room) {
  if (tokens < kRun<T> || room < kRun<T>) return false;
  for (int64_t i = 1; i < kRun<T>; i++)
    if (slots[i] != slots[0] + i) return false;
  return true;
}

// Writes a run of tokens into a [dim, token] block, a square of lanes at a time. Two 16-bit tokens share a lane.
template <class T> void store_run(const T* from, int64_t token_stride, T* to, int64_t dim_stride, int64_t size) {
  for (int64_t d = 0; d < size; d += kLanes) {
    Vec square[kLanes];
    HAL_UNROLL for (int i = 0; i < kLanes; i++) {
      const T* const first = from + i * (kRun<T> / kLanes) * token_stride + d;
      if constexpr (kRun<T> == kLanes) square[i] = read<Vec>(first);
      else square[i] = Vec(load_halves(first) | load_halves(first + token_stride) << 16);
    }
    transpose(square);
    HAL_UNROLL for (int i = 0; i < kLanes; i++) write(to + (d + i) * dim_stride, square[i]);
  }
}

template <class T>
void store_head(const CacheForm& form, const Pool& pool, const Heads& rows, int64_t head, const int64_t* slots,
                int64_t tokens) {
  const int64_t size = form.head_dim, stride = pool.dim_stride;
  const bool transposes = pool.token_stride == 1 && size % kLanes == 0;
  for (int64_t t = 0; t < tokens; t++) {
    if (slots[t] < 0) continue;
    const int64_t offset = slots[t] % form.block_size;
    T* to = pool.at<T>(slots[t] / form.block_size, offset, head);
    const T* from = rows.at<T>(t, head);
    if (stride == 1) {
      std::memmove(to, from, size * sizeof(T));
    } else if (transposes && is_run<T>(slots + t, tokens - t, form.block_size - offset)) {
      store_run(from, rows.token_stride, to, stride, size);
      t += kRun<T> - 1;
    } else {
      _Pragma("GCC unroll 4") for (int64_t d = 0; d < size; d++) to[d * stride] = from[d];
    }
  }
}

// NaN if the row is not finite.
template <class T> float int8_scale(const T* row, int64_t size) {
  Vec largest{}, zeros{};
  for (int64_t d = 0; d < size; d += kLanes) {
    const Vec x = load(row + d, size - d);
    largest = max(abs(x), largest);
    zeros += x * 0;
  }
  return std::max(reduce_max(largest) / 127, 1e-6f) + reduce_sum(zeros);
}

// `store_head` for an 8-bit cache.
template <class T>
void encode_head(const CacheForm& form, const Pool& pool, const Heads& rows, int64_t head, const int64_t* slots,
                 int64_t tokens) {
  const int64_t size = form.head_dim, stride = pool.dim_stride;
  const bool is_int8 = form.stored == kInt8;
  for (int64_t t = 0; t < tokens; t++) {
    if (slots[t] < 0) continue;
    const int64_t block = slots[t] / form.block_size, offset = slots[t] % form.block_size;
    const T* const from = rows.at<T>(t, head);
    uint8_t* const to = pool.at<uint8_t>(block, offset, head);
    float* const stored_scale = pool.scales.at(block, offset, head);
    if (is_int8) *stored_scale = int8_scale(from, size);
    const float scale = *stored_scale;
    for (int64_t d = 0; d < size; d += kLanes) {
      const Vec x = load(from + d, size - d) / scale;
      const UVec codes = is_int8 ? UVec(x + kRoundingShift) : nearest_e4m3(x);
      if (stride == 1 && d + kLanes <= size) store_bytes(to + d, codes);
      else for (int64_t i = 0; i < std::min<int64_t>(kLanes, size - d); i++) to[(d + i) * stride] = uint8_t(codes[i]);
    }
  }
}

}  // namespace

int check_slots(const CacheForm& form, const Cache& cache, const int64_t* slots, int64_t tokens) {
  if (!cache.has_memory(form) || !slots) return kNoMemory;
  for (int64_t t = 0; t < tokens; t++)
    if (slots[t] >= cache.blocks * form.block_size) return refuse(kBadSlot, t);
  return kOk;
}

void store_part(const CacheForm& form, const Pool& pool, const Heads& rows, int64_t head, const int64_t* slots,
                int64_t tokens) {
  auto copy = form.dtype == kFloat32 ? store_head<uint32_t> : store_head<uint16_t>;
  if (form.stored != form.dtype)
    copy = with_float_type(form.dtype, [](auto type) { return &encode_head<decltype(type)>; });
  copy(form, pool, rows, head, slots, tokens);
}

void store_tokens(const CacheForm& form, const Cache& cache, const Heads& k, const Heads& v, const int64_t* slots,
                  int64_t tokens, int64_t threads) {
  // A task is one head of K or of V, so no two threads write one place even if slots repeat.
  const int64_t heads = form.kv_heads;
  parallel_for(tokens * heads * form.head_dim < kElementsWorthThreads ? 1 : threads, 2 * heads,
               [&](int64_t task, int64_t) {
                 if (task < heads)
                   store_part(form, cache.k, k, task, slots, tokens);
                 else
                   store_part(form.of_values(), cache.v, v, task - heads, slots, tokens);
               });
}

HAL_EXPORT int hal_store(const CacheForm* form, int64_t tokens, const void* k, int64_t k_row, int64_t k_column,
                         const void* v, int64_t v_row, int64_t v_column, const int64_t* slots, HAL_CACHE_PARAMETERS,
                         int64_t threads) {
  const Cache cache = HAL_CACHE;
  if (!k || !v) return kNoMemory;
  if (const int status = check_slots(*form, cache, slots, tokens)) return status;
  store_tokens(*form, cache, {k, k_row, k_column}, {v, v_row, v_column}, slots, tokens, threads);
  return kOk;
}

}  // namespace hal

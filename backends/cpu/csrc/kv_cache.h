// The paged KV cache as the kernels see it, and the write into it.
#pragma once

#include "batch.h"

namespace hal {

// Mirrored by CacheForm in _plans.py.
struct CacheForm {
  int64_t dtype, stored;  // of the rows that come and go, and of the cache's elements: the same, kE4M3 or kInt8
  int64_t block_size, kv_heads, head_dim, value_dim;

  // For the code that takes either pool, and reads its size in `head_dim`.
  CacheForm of_values() const { return {dtype, stored, block_size, kv_heads, value_dim, value_dim}; }
};

// What an 8-bit cache's codes are multiplied by, indexed [block, token, head]. Those of fp8 vary only with the head.
struct Scales {
  float* data;
  int64_t block_stride, token_stride, head_stride;

  float* at(int64_t block, int64_t token, int64_t head) const {
    return data + block * block_stride + token * token_stride + head * head_stride;
  }
};

// K or V, indexed [block, token, head, dim].
struct Pool {
  void* data;
  int64_t block_stride, token_stride, head_stride, dim_stride;
  Scales scales;

  template <class T> T* at(int64_t block, int64_t token, int64_t head) const {
    return static_cast<T*>(data) + block * block_stride + token * token_stride + head * head_stride;
  }
};

struct Cache {
  Pool k, v;
  int64_t blocks;

  bool has_memory(const CacheForm& form) const {
    return k.data && v.data && (form.stored == form.dtype || (k.scales.data && v.scales.data));
  }
};

// How an entry point takes a cache, in the order of _cache_arguments in _attention.py, and the Cache made of that.
#define HAL_POOL_PARAMETERS(x)                                                                       \
  void *x##_pool, int64_t x##_block, int64_t x##_token, int64_t x##_head, int64_t x##_dim, float *x##_scales, \
      int64_t x##_scale_block, int64_t x##_scale_token, int64_t x##_scale_head
#define HAL_POOL(x) \
  Pool{x##_pool, x##_block, x##_token, x##_head, x##_dim, {x##_scales, x##_scale_block, x##_scale_token, x##_scale_head}}
#define HAL_CACHE_PARAMETERS HAL_POOL_PARAMETERS(k), HAL_POOL_PARAMETERS(v), int64_t blocks
#define HAL_CACHE Cache{HAL_POOL(k), HAL_POOL(v), blocks}

// [tokens, heads, head_dim], with adjacent elements in a head.
struct Heads {
  const void* data;
  int64_t token_stride, head_stride;

  template <class T> const T* at(int64_t token, int64_t head) const {
    return static_cast<const T*>(data) + token * token_stride + head * head_stride;
  }
};

int check_slots(const CacheForm& form, const Cache& cache, const int64_t* slots, int64_t tokens);

// `store_tokens` for one head of one pool, whose size is the form's `head_dim`.
void store_part(const CacheForm& form, const Pool& pool, const Heads& rows, int64_t head, const int64_t* slots,
                int64_t tokens);

// Skips negative slots. Of two tokens with one slot, the later stays.
void store_tokens(const CacheForm& form, const Cache& cache, const Heads& k, const Heads& v, const int64_t* slots,
                  int64_t tokens, int64_t threads);

}  // namespace hal

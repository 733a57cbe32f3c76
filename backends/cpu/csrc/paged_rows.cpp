#include "paged_rows.h"

namespace hal {

int RowCache::check_slots(const Cache& pools, const int64_t* slots, int64_t tokens) const {
  if (!RowPart{form, pools.k, first_size}.has_memory() || !RowPart{form, pools.v, second_size}.has_memory() || !slots)
    return kNoMemory;
  for (int64_t t = 0; t < tokens; t++)
    if (slots[t] >= pools.blocks * form.block_size) return refuse(kBadSlot, t);
  return kOk;
}

void RowCache::store(const Cache& pools, const TokenRows& rows, const int64_t* slots, int64_t tokens) const {
  const int64_t block_rows = form.block_rows();
  const CacheForm first{form.dtype, form.stored, block_rows, 1, first_size};
  const CacheForm second{form.dtype, form.stored, block_rows, 1, second_size};
  for (int64_t t = 0; t < tokens; t++) {
    if (slots[t] < 0) continue;
    const int64_t slot = slots[t] / form.block_size * block_rows + slots[t] % form.block_size / form.pool_ratio;
    store_part(first, pools.k, {rows.at(t, 0), 0, 0}, 0, &slot, 1);
    if (second_size) store_part(second, pools.v, {rows.at(t, first_size), 0, 0}, 0, &slot, 1);
  }
}

HAL_EXPORT int hal_store_rows(const RowCache* cache, int64_t tokens, void* rows, int64_t stride, const int64_t* slots,
                              HAL_CACHE_PARAMETERS) {
  if (const int status = cache->check_slots(HAL_CACHE, slots, tokens)) return status;
  cache->store(HAL_CACHE, {rows, cache->form.dtype, stride}, slots, tokens);
  return kOk;
}

}  // namespace hal

// The front end of latent attention after its projections: the norms, RoPE and the store.
#include "paged_rows.h"
#include "rotation.h"

namespace hal::latent {

// Mirrored by LatentQKV in _plans.py.
struct FrontEnd {
  RowCache cache;
  Rope rope;
  const float* kv_norm;
  int64_t heads, query_dim, query_norm, deinterleaved;
  double eps;
};

namespace {

// Turns the elements just before `end`. `spare` has room for them.
void turn_last(const FrontEnd& plan, const Rotation& rotation, float* end, float* spare) {
  const int64_t pairs = plan.rope.pairs;
  float* const x = end - 2 * pairs;
  rotation.turn(plan.rope, x);
  if (!plan.deinterleaved) return;
  std::copy_n(x, 2 * pairs, spare);
  for (int64_t i = 0; i < pairs; i++) x[i] = spare[2 * i], x[pairs + i] = spare[2 * i + 1];
}

}  // namespace

HAL_EXPORT int hal_latent_qkv(const FrontEnd* plan, int64_t tokens, void* x, int64_t x_stride, void* kv,
                              int64_t kv_stride, const int64_t* positions, const int64_t* slots, void* q,
                              HAL_CACHE_PARAMETERS, int64_t threads) {
  const RowCache& cache = plan->cache;
  if (!positions || !q) return kNoMemory;
  if (const int status = cache.check_slots(HAL_CACHE, slots, tokens)) return status;
  const int64_t dtype = cache.form.dtype, size = plan->query_dim, row_size = cache.first_size + cache.second_size;
  const int64_t stride = round_up(std::max(size, row_size), 16), q_width = plan->heads * size;
  const Scratch<char> finished(tokens * row_size * element_size(dtype));
  const Scratch<float> memory(threads * 4 * stride);
  if (!finished || !memory) return kOutOfMemory;
  const TokenRows rows{finished, dtype, row_size}, queries{x, dtype, x_stride}, out{q, dtype, q_width};

  for_each_row(threads, tokens, q_width + row_size, [&](int64_t t, int64_t thread) {
    float *const row = memory + thread * 4 * stride, *const spare = row + stride;
    const Rotation rotation{row + 2 * stride, row + 3 * stride};
    rotation.set(plan->rope, positions + t, 0);
    for (int64_t first = 0; first < q_width; first += size) {
      TokenRows{queries.at(t, first), dtype, 0}.read(0, size, row);
      if (plan->query_norm) normalize_row(row, size, nullptr, plan->eps);
      turn_last(*plan, rotation, row + size, spare);
      out.write(t, first, size, row);
    }
    TokenRows{kv, dtype, kv_stride}.read(t, row_size, row);
    normalize_row(row, cache.first_size, plan->kv_norm, plan->eps);
    turn_last(*plan, rotation, row + row_size, spare);
    rows.write(t, 0, row_size, row);
  });
  cache.store(HAL_CACHE, rows, slots, tokens);
  return kOk;
}

}  // namespace hal::latent

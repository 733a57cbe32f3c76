// Latent attention for any batch: its checks, and the choice of a form for each sequence.
#include "latent_call.h"

namespace hal::latent {
namespace {

// Fewer queries leave lanes idle, and do not repay transposing the up-projection.
constexpr int64_t kFewestExpandedQueries = 48;

// Blocks that no query reads are not checked: an engine may have freed them.
int check_rows(const Call& call, int64_t i) {
  const Sequence sequence = call.batch[i];
  const RowTable table = call.table(i);
  const Range rows = call.seen(sequence, {0, sequence.queries});
  if (rows.size() > 0 && table.column(rows.last - 1) >= call.table_width) return refuse(kTableTooShort, i);
  const int64_t bad = table.find_bad_column(rows, call.cache.blocks);
  if (bad < 0) return kOk;
  if (!call.plan.top_k) return refuse(kBadBlock, i * call.table_width + bad);

  for (int64_t token = 0; token < sequence.queries; token++) {
    const int64_t row = sequence.first_row + token;
    const Range seen = call.seen(sequence, {token, token + 1});
    for (int64_t k = 0; k < call.plan.top_k; k++) {
      const int64_t index = call.indices[row * call.indices_stride + k];
      if (index >= 0 && index < seen.last && table.find_bad_column({index, index + 1}, call.cache.blocks) >= 0)
        return refuse(kBadBlock, i * call.table_width + table.column(index));
    }
  }
  return kOk;
}

int check(const Call& call) {
  if (!call.latent.has_memory() || !call.rotary.has_memory() || !call.block_table || !call.q.data || !call.out ||
      (call.plan.top_k && !call.indices))
    return kNoMemory;
  if (const int status = call.batch.check()) return status;
  for (int64_t i = 0; i < call.batch.sequences; i++)
    if (const int status = call.batch[i].is_padding() ? kOk : check_rows(call, i)) return status;
  return kOk;
}

// Whether each query's indices are all that it sees, in order, as our indexer gives them for a short prompt.
bool chooses_all(const Call& call, const Sequence& sequence) {
  for (int64_t token = sequence.queries - 1; token >= 0; token--) {
    const int32_t* const indices = call.indices + (sequence.first_row + token) * call.indices_stride;
    const int64_t seen = call.seen(sequence, {token, token + 1}).last;
    if (seen > call.plan.top_k) return false;
    for (int64_t k = 0; k < call.plan.top_k; k++)
      if (indices[k] != (k < seen ? k : -1)) return false;
  }
  return true;
}

// Whether the expanded form can run a sequence, and with fewer multiplications.
bool should_expand(const Call& call, const Sequence& sequence) {
  const Plan& plan = call.plan;
  if (sequence.is_padding() || call.is_bare() || sequence.queries < kFewestExpandedQueries) return false;
  if (plan.top_k && !chooses_all(call, sequence)) return false;
  const int64_t queries = std::min(sequence.queries, kMostExpandedQueries), middle = sequence.queries / 2;
  const double pairs = double(queries) * call.seen(sequence, {middle, middle + 1}).size();
  const double keys = call.seen(sequence, {middle - queries / 2, middle + queries / 2}).size();
  const double up = (plan.head_dim + plan.value_dim) * plan.latent_dim;
  return pairs * (plan.head_dim + plan.value_dim) + keys * up < pairs * 2 * plan.latent_dim + queries * up;
}

}  // namespace

// `indices` and `lse` are null if the op has none.
HAL_EXPORT int hal_latent_attention(const Plan* plan, int64_t tokens, const void* q, int64_t q_row, int64_t q_column,
                                    int64_t sequences, const int32_t* query_start, const int32_t* kv_lens,
                                    const int32_t* block_table, int64_t table_width, const int32_t* indices,
                                    int64_t indices_stride, void* out, float* lse, HAL_CACHE_PARAMETERS,
                                    int64_t threads) {
  const Batch batch{query_start, kv_lens, sequences, tokens};
  const Heads queries{q, q_row, q_column};
  const Scratch<bool> expands(sequences);
  if (!expands) return kOutOfMemory;
  const Call call{*plan, batch, HAL_CACHE, block_table, table_width,
                  queries, indices, indices_stride, out, lse, expands};
  if (const int status = check(call)) return status;
  for (int64_t i = 0; i < sequences; i++) expands[i] = should_expand(call, batch[i]);
  const int64_t row_bytes = plan->heads * plan->value_dim * element_size(plan->cache.dtype);
  batch.clear_other_rows(out, row_bytes, [&](int64_t i) { return !batch[i].is_padding(); });
  if (lse) std::fill_n(lse, tokens * plan->heads, -kInf);
  if (const Status status = run_expanded(call, threads)) return status;
  return run_absorbed(call, threads);
}

}  // namespace hal::latent

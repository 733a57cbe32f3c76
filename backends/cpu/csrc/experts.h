#pragma once

#include "matmul.h"
#include "token_rows.h"

namespace hal {

enum Activation : int64_t { kSilu = 0, kGelu = 1, kGeluTanh = 2, kRelu2 = 3, kGptOss = 4, kSitu = 5 };

// Mirrored by Experts in _plans.py.
struct Experts {
  Matrix w13, w2;             // w13 has twice w2's columns as rows if gated, gate rows first
  const int32_t* expert_map;  // [experts]: global id to local, or null
  int64_t experts, local_experts, top_k, activation, weight_input;
  double limit, alpha;        // the limit is infinite if there is none
  double gate_cap, up_cap;    // of situ

  // Floats of scratch that `add_experts` needs for each token.
  int64_t scratch_floats() const { return (w13.smooth ? top_k : 1) * w13.input_floats() + top_k * w2.input_floats(); }
};

// Each token's [top_k] choices.
struct Routing {
  const float* weights;
  const void* ids;
  int64_t id_bytes;  // 4 or 8

  int64_t id(int64_t index) const {
    return id_bytes == 8 ? static_cast<const int64_t*>(ids)[index] : static_cast<const int32_t*>(ids)[index];
  }
  Routing from(int64_t index) const {
    return {weights + index, static_cast<const char*>(ids) + index * id_bytes, id_bytes};
  }
};

// A stack of experts, and which of them each token has chosen. Null for none.
struct Chosen {
  const Experts* experts;
  Routing routing;
};

// Adds the weighted outputs of each token's routed experts, in order of local id, and then of its shared ones, to its
// row of `sums`. Rows of `sums` are `sums_stride` apart.
Status add_experts(Chosen routed, Chosen shared, TokenRows x, int64_t tokens, float* sums, int64_t sums_stride,
                   int64_t threads);

}  // namespace hal

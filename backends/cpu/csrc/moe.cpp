// The whole layer, a chunk of tokens at a time: logits, routing, experts, shared expert, and one rounding at the end.
#include "experts.h"
#include "linear.h"
#include "router.h"
#include "vec_math.h"

namespace hal {

// Mirrored by Layer in _plans.py. An absent part has null weights; the experts op is a layer with nothing else.
struct Layer {
  Experts routed, shared;
  Matrix logits, shared_gate;
  Router router;
  int64_t dtype;
};

namespace {

// A call's inputs from some token on. The caller may bring logits or routing; null means compute them.
struct Tokens {
  TokenRows x, logits;
  const int64_t* ids;
  Routing routing;

  Tokens from(int64_t token, int64_t top_k) const {
    return {x.from(token), logits.data ? logits.from(token) : logits, ids ? ids + token : nullptr,
            routing.ids ? routing.from(token * top_k) : routing};
  }
};

Status add_chunk(const Layer& layer, Tokens in, int64_t tokens, float* sums, int64_t stride, int64_t threads) {
  const int64_t to_route = in.routing.ids ? 0 : tokens, to_share = layer.shared.w13.codes.data ? tokens : 0;
  const int64_t choices = to_route * layer.router.top_k;
  Scratch<float> floats(to_route * layer.router.experts + choices + to_share);
  Scratch<int32_t> ids(choices + to_share);
  if (!floats || !ids) return kOutOfMemory;
  float *const weights = floats, *const gates = weights + choices, *const logits = gates + to_share;

  if (to_route) {
    if (!in.logits.data) {
      in.logits = {logits, kFloat32, layer.router.experts};
      if (Status failure = linear(layer.logits, in.x, tokens, in.logits, threads)) return failure;
    }
    if (Status failure = route(layer.router, in.logits, in.ids, tokens, weights, ids, threads)) return failure;
    in.routing = {weights, ids, sizeof(int32_t)};
  }

  // The shared expert is a stack of one, which every token chooses with its gate as the weight.
  const Chosen shared{to_share ? &layer.shared : nullptr, {gates, ids + choices, sizeof(int32_t)}};
  std::fill_n(ids + choices, to_share, 0);
  std::fill_n(gates, to_share, 1.0f);
  if (layer.shared_gate.codes.data) {
    if (Status failure = linear(layer.shared_gate, in.x, tokens, {gates, kFloat32, 1}, threads)) return failure;
    for (int64_t t = 0; t < tokens; t += kLanes) store(gates + t, sigmoid(load(gates + t, tokens - t)), tokens - t);
  }
  return add_experts({&layer.routed, in.routing}, shared, in.x, tokens, sums, stride, threads);
}

Status run_layer(const Layer& layer, Tokens in, int64_t tokens, void* out, int64_t threads) {
  const Experts& routed = layer.routed;
  const int64_t hidden = routed.w2.rows, stride = round_up(hidden, 32) + 16;
  const int64_t floats = stride + routed.experts + routed.scratch_floats() + layer.shared.scratch_floats();
  // Every chunk reads the weights again, so it brings an average expert enough tokens to hide that.
  const int64_t fewest = std::min<int64_t>(ceil_div(32 * routed.experts, routed.top_k), 1024);
  const int64_t chunk = chunk_tokens(tokens, floats * sizeof(float), 32 << 20, fewest);
  const TokenRows result{out, layer.dtype, hidden};
  Scratch<float> sums(chunk * stride);
  if (!sums) return kOutOfMemory;

  for (int64_t start = 0; start < tokens; start += chunk) {
    const int64_t count = std::min(chunk, tokens - start);
    for_each_row(threads, count, hidden, [&](int64_t t, int64_t) { std::fill_n(sums + t * stride, stride, 0.0f); });
    if (Status failure = add_chunk(layer, in.from(start, routed.top_k), count, sums, stride, threads)) return failure;
    for_each_row(threads, count, hidden,
                 [&](int64_t t, int64_t) { result.write(start + t, 0, hidden, sums + t * stride); });
  }
  return kOk;
}

}  // namespace

HAL_EXPORT int hal_experts(const Layer* layer, void* x, int64_t x_stride, int64_t tokens, const float* weights,
                           const void* ids, int64_t id_bytes, void* out, int64_t threads) {
  return run_layer(*layer, {{x, layer->dtype, x_stride}, {}, nullptr, {weights, ids, id_bytes}}, tokens, out, threads);
}

HAL_EXPORT int hal_moe(const Layer* layer, void* x, int64_t x_stride, int64_t tokens, const int64_t* token_ids,
                       void* logits, int64_t logits_dtype, int64_t logits_stride, void* out, int64_t threads) {
  const Tokens in{{x, layer->dtype, x_stride}, {logits, logits_dtype, logits_stride}, token_ids, {}};
  return run_layer(*layer, in, tokens, out, threads);
}

}  // namespace hal

// The least that memory and the multipliers need for a given amount of work: what `hal bench` compares kernels with.
#include "runtime.h"
#include "vec_instructions.h"

namespace hal {

// Mirrored by Probe in _plans.py.
struct Probe {
  int64_t streams;  // far-apart places that each thread reads at once; the best number depends on the processor
  int64_t dtype;    // of a product's operands
};

namespace {

template <int Streams> uint32_t read_span(const char* data, int64_t bytes) {
  const int64_t length = bytes / Streams / 64 * 64;
  UVec seen{};
  for (int64_t i = 0; i < length; i += 64)
    HAL_UNROLL for (int stream = 0; stream < Streams; stream++) {
      UVec line{};
      HAL_UNROLL for (size_t part = 0; part < 64; part += sizeof(UVec)) {
        line |= read<UVec>(data + stream * length + i + part);
      }
      seen |= line;
    }
  return reduce(seen, [](UVec a, UVec b) { return a | b; });
}

// Does `operations` operations by repeating `step(sum, a, b)`, which does `each`, in registers.
template <class Sum, class Operand, class Step>
void repeat(int64_t operations, int64_t each, int64_t threads, Step step) {
  constexpr int kChains = kRegisters - 4;
  const int64_t tasks = 16 * threads, rounds = operations / (tasks * kChains * each);
  parallel_for(threads, tasks, [&](int64_t, int64_t) {
    volatile float opaque = 0.5f;
    Operand a = Operand(splat(opaque)), b = Operand(splat(opaque));
    Sum sums[kChains], total{};
    HAL_UNROLL for (Sum& sum : sums) sum = Sum(splat(opaque));
    for (int64_t round = 0; round < rounds; round++)
      HAL_UNROLL for (Sum& sum : sums) {
        pin(a);  // or the product is taken out of the loop
        sum = step(sum, a, b);
      }
    HAL_UNROLL for (Sum& sum : sums) total = Sum(UVec(total) | UVec(sum));
    opaque = reduce_sum(Vec(total));
  });
}

}  // namespace

// Reads `bytes` bytes, but for under a cache line per stream.
HAL_EXPORT int hal_read_memory(const Probe* probe, const char* data, int64_t bytes, int64_t threads) {
  const int64_t tasks = 8 * threads, span = bytes / tasks / 64 * 64;
  auto read = probe->streams >= 8 ? read_span<8> : probe->streams >= 4 ? read_span<4> : read_span<1>;
  parallel_for(threads, tasks, [&](int64_t task, int64_t) {
    [[maybe_unused]] volatile uint32_t used = read(data + task * span, span);
  });
  return kOk;
}

// Does `operations` operations as multiply-adds in registers, by this build's best instruction for the operands.
HAL_EXPORT int hal_multiply_add(const Probe* probe, int64_t operations, int64_t threads) {
#if defined(HAL_NEON_MATRIX)
  if (probe->dtype == kBFloat16)
    repeat<Vec, UVec>(operations, 32, threads, [](Vec sum, UVec a, UVec b) { return dot_rows_bf16(sum, a, b); });
  else if (probe->dtype == kInt8)
    repeat<IVec, UVec>(operations, 64, threads, [](IVec sum, UVec a, UVec b) { return dot_rows_int8(sum, a, b); });
#else
  if (kHasBFloat16Dot && probe->dtype == kBFloat16)
    repeat<Vec, UVec>(operations, 4 * kLanes, threads, [](Vec sum, UVec a, UVec b) { return dot_bf16(sum, a, b); });
  else if (kHasInt8Dot && probe->dtype == kInt8)
    repeat<IVec, UVec>(operations, 8 * kLanes, threads, [](IVec sum, UVec a, UVec b) { return dot_int8(sum, a, b); });
  else if (probe->dtype == kInt8)
    repeat<IVec, UVec>(operations, 4 * kLanes, threads, [](IVec sum, UVec a, UVec b) { return dot_int16(sum, a, b); });
#endif
  else
    repeat<Vec, Vec>(operations, 2 * kLanes, threads, [](Vec sum, Vec a, Vec b) { return fma(a, b, sum); });
  return kOk;
}

}  // namespace hal

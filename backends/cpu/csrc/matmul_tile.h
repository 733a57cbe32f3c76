// The inner loop of the matrix product: a few weight rows against a few tokens, with all their sums in registers.
//
// The vector lies along the columns. So weights need no packing, and an expert with three tokens wastes no lanes.
#pragma once

#include "matmul_methods.h"
#include "matmul_steps.h"

namespace hal {

// A loop whose index is a constant from the start. With an ordinary one, however unrolled, GCC may leave the sums in
// memory, which halves the speed.
template <class Body, int... I> HAL_INLINE void repeat(Body body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>{}), ...);
}
template <int Count, class Body> HAL_INLINE void repeat(Body body) {
  repeat(body, std::make_integer_sequence<int, Count>{});
}
#define HAL_EACH(index) [&](auto index) __attribute__((always_inline))

// Prefetches go to L2, or with AVX-512 to L1: on Zen 5 that streams a tenth faster when memory is not contended.
constexpr int kLocality = kLanes == 16 ? 3 : 2;

// Columns in a round of the inner loop: whole steps, and at least a cache line of each row.
template <class Step> constexpr int kRoundColumns = std::max<int>(Step::kColumns, 8 * kLine / Step::Decoder::kBits);

template <class Step, int Tokens> class Tile {
  using Decoder = typename Step::Decoder;
  using Value = typename Step::Value;
  using Sum = typename Step::Sum;
  static constexpr int kGroup = Step::kGroup, kSteps = kRoundColumns<Step> / Step::kColumns;
  static constexpr int kRoundLines = kRoundColumns<Step> * Decoder::kBits / 8 / kLine;  // of each row
  // Rows that fit in registers, each with its sums and its weights, beside one input.
  static constexpr int kRowsThatFit = (kRegisters - 1 - Step::kSpareRegisters) / (Tokens + Step::kRegistersPerRow);

 public:
  static constexpr int kRows = kGroup == 2 ? 8 : std::clamp(kRowsThatFit, 2, 4);
  static constexpr int kHeight = ceil_div(Tokens, kGroup), kWidth = kRows / kGroup, kSums = kHeight * kWidth;
  static constexpr int kQuads = kGroup == 2 ? kSums : ceil_div(kSums, 4);

  static void run(const Tiles& tiles, Prefetcher& prefetcher) {
    if constexpr (kHasLeanLoop)
      if (!prefetcher.gap) return run_loop<true>(tiles, prefetcher);
    run_loop<false>(tiles, prefetcher);
  }

 private:
  // The tiles that take most of a prefill get a loop for one prefetch stream, with no branch and no spilled counter.
  static constexpr bool kHasLeanLoop = kLanes == 16 && !Decoder::kIsGrouped && (Tokens == 5 || Tokens == 6);

  template <bool OneStream> __attribute__((noinline)) static void run_loop(const Tiles& tiles, Prefetcher& prefetcher) {
    const Value* x[Tokens];
    repeat<Tokens>(HAL_EACH(t) { x[t] = static_cast<const Value*>(tiles.inputs[t].data) + tiles.column; });
    const int64_t depth = tiles.depth;
    Sum starts[kHeight] = {};
    if constexpr (Step::kIsOffset) find_starts(x, depth, starts);
    TileScales scales{};
    if constexpr (Decoder::kIsGrouped) {
      scales = *tiles.scales;
      scales.first += tiles.column >> scales.groups.shift;
    }

    Prefetcher ahead = prefetcher;
    for (int64_t tile = 0; tile < tiles.count; tile++) {
      const char* w[kRows];
      repeat<kRows>(HAL_EACH(r) { w[r] = tiles.rows[r] + tile * tiles.advance; });
      if (ahead.lookahead) ahead.at = uintptr_t(w[0]) + ahead.lookahead;
      Sum sums[kSums];
      repeat<kSums>(HAL_EACH(i) { sums[i] = starts[i / kWidth]; });
      int64_t k = 0;
      do {
        fetch<OneStream>(ahead);
        auto step = HAL_EACH(i) {
          if constexpr (Decoder::kIsGrouped) step_by_rows(w, scales, x, k + i * Step::kColumns, sums);
          else step_by_tokens(w, x, k + i * Step::kColumns, sums);
        };
        // Long steps, and the many of a narrow vector, gain nothing from unrolling but time in the compiler.
        if constexpr (kLanes > 4 && !Decoder::kIsGrouped) repeat<kSteps>(step);
        else _Pragma("GCC unroll 1") for (int64_t i = 0; i < kSteps; i++) step(i);
      } while ((k += kRoundColumns<Step>) < depth);
      if constexpr (kRegisters == 16) repeat<kSums>(HAL_EACH(i) { pin(sums[i]); });  // or GCC spills one in the loop
      add_to_totals(sums, tiles.totals + tile * kQuads);
      scales.first += scales.to_next_tile;
    }
    prefetcher.at = ahead.at;
  }

  // Sums start at minus what an offset in the weights will add to them.
  static HAL_INLINE void find_starts(const Value* const* x, int64_t depth, Sum* starts) {
    for (int64_t k = 0; k < depth; k += Step::kColumns)
      repeat<Tokens>(HAL_EACH(t) { starts[t] = Step::add(starts[t], Step::zero(), Step::inputs(x[t] + k, 0)); });
    repeat<Tokens>(HAL_EACH(t) { starts[t] = -starts[t]; });
  }

  template <bool OneStream> static HAL_INLINE void fetch(Prefetcher& ahead) {
    auto fetch_stream = HAL_EACH(r) {
      repeat<kRoundLines>(HAL_EACH(line) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead.at + r * ahead.gap + line * kLine), 0, kLocality);
      });
    };
    fetch_stream(0);
    if (!OneStream && ahead.gap) repeat<kRows - 1>(HAL_EACH(r) { fetch_stream(r + 1); });
    ahead.at += ahead.step;
  }

  // Holds a part of every row, and loads each token's inputs once.
  static HAL_INLINE void step_by_tokens(const char* const* w, const Value* const* x, int64_t k, Sum* sums) {
    repeat<Step::kParts * kGroup>(HAL_EACH(part) {
      auto load_weights = HAL_EACH(r) { return Step::weights(Decoder::open(w[r], k), part / kGroup); };
      auto load_inputs = HAL_EACH(t) { return Step::inputs(x[t < Tokens ? t : Tokens - 1] + k, part / kGroup); };
      // In groups of two, each of the step's parts is taken in halves. An odd token is its own partner.
      auto operand = [&](int i, auto load) __attribute__((always_inline)) {
        if constexpr (kGroup == 1) return load(i);
        else return join_halves(load(2 * i), load(2 * i + 1), part % 2);
      };
      UVec weights[kWidth];
      repeat<kWidth>(HAL_EACH(r) { weights[r] = operand(r, load_weights); });
      repeat<kHeight>(HAL_EACH(t) {
        UVec inputs = operand(t, load_inputs);
        if constexpr (Tokens > 1) pin(inputs);
        repeat<kWidth>(HAL_EACH(r) { sums[t * kWidth + r] = Step::add(sums[t * kWidth + r], weights[r], inputs); });
      });
    });
  }

  // Where decoding needs the registers, takes a part of one row at a time.
  static HAL_INLINE void step_by_rows(const char* const* w, const TileScales& scales, const Value* const* x, int64_t k,
                                      Sum* sums) {
    typename Decoder::Chunk chunks[kRows];
    repeat<Step::kParts>(HAL_EACH(part) {
      repeat<kRows>(HAL_EACH(r) {
        const float* const own = scales.first + r * scales.to_next_row;
        if (part == 0) chunks[r] = Decoder::open({w[r], own, own + scales.to_offsets, scales.groups}, k);
        const auto weights = Step::weights(chunks[r], part);
        repeat<Tokens>(HAL_EACH(t) {
          sums[t * kRows + r] = Step::add(sums[t * kRows + r], weights, Step::inputs(x[t] + k, part));
        });
      });
    });
  }

  // Integers are added up as integers.
  static HAL_INLINE void add_to_totals(const Sum* sums, Quad* totals) {
    repeat<kQuads>(HAL_EACH(quad) {
      auto sum = HAL_EACH(i) { return sums[4 * quad + i < kSums ? 4 * quad + i : kSums - 1]; };
      if constexpr (kGroup == 2) totals[quad] += __builtin_convertvector(sums[quad], Quad);
      else totals[quad] += __builtin_convertvector(sum_lanes(sum(0), sum(1), sum(2), sum(3)), Quad);
    });
  }
};

// Writes tile i's row r to column `starts[r] + i` of `out`.
template <int Tokens, int Rows, int Group, int Quads>
void scatter(const Quad* totals, int64_t tiles, const int64_t* starts, Products out) {
  for (int quad = 0; quad < Quads; quad++) {
    float spare[kMaxRows];  // takes the lanes that hold no result
    float* to[4];
    HAL_UNROLL for (int lane = 0; lane < 4; lane++) {
      const int token = Group == 2 ? quad / (Rows / 2) * 2 + lane / 2 : (4 * quad + lane) / Rows;
      const int row = Group == 2 ? quad % (Rows / 2) * 2 + lane % 2 : (4 * quad + lane) % Rows;
      to[lane] = token < Tokens ? out[token] + starts[row] : spare;
    }
    int64_t tile = 0;
    for (; tile + 4 <= tiles; tile += 4) {
      Quad square[4];
      HAL_UNROLL for (int i = 0; i < 4; i++) square[i] = totals[(tile + i) * Quads + quad];
      transpose_quads(square);
      HAL_UNROLL for (int lane = 0; lane < 4; lane++) write(to[lane] + tile, square[lane]);
    }
    for (; tile < tiles; tile++)
      HAL_UNROLL for (int lane = 0; lane < 4; lane++) to[lane][tile] = totals[tile * Quads + quad][lane];
  }
}

}  // namespace hal

// The inner loop of the matrix product: a few weight rows against a few tokens, with all their sums in registers.
//
// The vector lies along the columns. So weights need no packing, and an expert with three tokens wastes no lanes.
#pragma once

#include "matmul.h"
#include "matmul_steps.h"
#include "vec_reduce.h"

namespace hal {

constexpr int64_t kLine = 64;  // bytes
constexpr int kMostTileRows = 8, kMostTileTokens = 8;

// Walks over weights that are needed soon, a step for each round of the inner loop.
struct Prefetcher {
  uintptr_t at;
  int64_t step;
  int64_t gap = 0;        // if set, there is a stream for each row of the tile, this far apart
  int64_t lookahead = 0;  // if set, those streams are the tile's own rows, this far ahead
};

// A run of tiles that share their tokens and columns.
struct Tiles {
  const char* rows[kMostTileRows];  // the first tile's, at the first column
  int64_t advance;                  // bytes from one tile's rows to the next one's
  int64_t count;
  const Input* inputs;
  int64_t column, depth;  // depth is in whole rounds, and not 0
  Quad* totals;           // each tile adds to `quads` of them
};

// Columns in a round of the inner loop: whole steps, and at least a cache line of each row.
template <class Step> constexpr int kRoundColumns = std::max<int>(Step::kColumns, kLine / sizeof(typename Step::Code));

// The tokens of the tile that multiplies fastest, and of the tallest one that still beats two passes.
template <class Step>
constexpr int kBestTileTokens = Step::kGroup == 2 ? 8 : kRegisters == 32 ? 6 : 4 - Step::kSpareRegisters;
constexpr int kTallestTileTokens = kRegisters == 32 ? 8 : 5;

template <class Step, int Tokens> class Tile {
  using Code = typename Step::Code;
  using Value = typename Step::Value;
  using Sum = typename Step::Sum;
  static constexpr int kGroup = Step::kGroup;

 public:
  // As many as fit in registers, each with its sums and its weights, beside one input.
  static constexpr int kRows = kGroup == 2 ? 8 : std::min(4, (kRegisters - 1 - Step::kSpareRegisters) / (Tokens + 1));
  static constexpr int kHeight = ceil_div(Tokens, kGroup), kWidth = kRows / kGroup, kSums = kHeight * kWidth;
  static constexpr int kQuads = kGroup == 2 ? kSums : ceil_div(kSums, 4);

  __attribute__((noinline)) static void run(const Tiles& tiles, Prefetcher& prefetcher) {
    const Value* x[Tokens];
    HAL_UNROLL for (int t = 0; t < Tokens; t++) x[t] = static_cast<const Value*>(tiles.inputs[t].data) + tiles.column;
    const int64_t depth = tiles.depth;
    Sum starts[kHeight];
    find_starts(x, depth, starts);

    Prefetcher ahead = prefetcher;
    for (int64_t tile = 0; tile < tiles.count; tile++) {
      const Code* w[kRows];
      HAL_UNROLL for (int r = 0; r < kRows; r++)
        w[r] = reinterpret_cast<const Code*>(tiles.rows[r] + tile * tiles.advance);
      if (ahead.lookahead) ahead.at = uintptr_t(w[0]) + ahead.lookahead;
      Sum sums[kSums];
      HAL_UNROLL for (int i = 0; i < kSums; i++) sums[i] = Step::kIsOffset ? starts[i / kWidth] : Sum{};
      int64_t k = 0;
      do run_round(w, x, k, sums, ahead);
      while ((k += kRoundColumns<Step>) < depth);
      add_to_totals(sums, tiles.totals + tile * kQuads);
    }
    prefetcher.at = ahead.at;
  }

  // Writes tile i's row r to column `starts[r] + i` of `out`.
  static void scatter(const Quad* totals, int64_t tiles, const int64_t* starts, Products out) {
    // Calls `body(lane, address)` for each result in a quad.
    auto for_each_result = [&](int quad, int64_t tile, auto body) __attribute__((always_inline)) {
      HAL_UNROLL for (int lane = 0; lane < 4; lane++) {
        const int token = kGroup == 2 ? quad / kWidth * 2 + lane / 2 : (4 * quad + lane) / kRows;
        const int row = kGroup == 2 ? quad % kWidth * 2 + lane % 2 : (4 * quad + lane) % kRows;
        if (token < Tokens) body(lane, out[token] + starts[row] + tile);
      }
    };
    for (int quad = 0; quad < kQuads; quad++) {
      int64_t tile = 0;
      for (; tile + 4 <= tiles; tile += 4) {
        Quad square[4];
        HAL_UNROLL for (int i = 0; i < 4; i++) square[i] = totals[(tile + i) * kQuads + quad];
        transpose_quads(square);
        for_each_result(quad, tile, [&](int lane, float* to) { write(to, square[lane]); });
      }
      for (; tile < tiles; tile++)
        for_each_result(quad, tile, [&](int lane, float* to) { *to = totals[tile * kQuads + quad][lane]; });
    }
  }

 private:
  // Sums start at minus what an offset in the weights will add to them.
  static HAL_INLINE void find_starts(const Value* const* x, int64_t depth, Sum* starts) {
    if constexpr (Step::kIsOffset) {
      Sum excess[Tokens] = {};
      for (int64_t k = 0; k < depth; k += Step::kColumns)
        HAL_UNROLL for (int t = 0; t < Tokens; t++)
          excess[t] = Step::add(excess[t], Step::zero(), Step::inputs(x[t] + k, 0));
      HAL_UNROLL for (int t = 0; t < Tokens; t++) starts[t] = -excess[t];
    }
  }

  static HAL_INLINE void run_round(const Code* const* w, const Value* const* x, int64_t k, Sum* sums,
                                   Prefetcher& ahead) {
    auto fetch = [&](int stream) __attribute__((always_inline)) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.at + stream * ahead.gap), 0, 2);
    };
    fetch(0);
    if (ahead.gap) {
      HAL_UNROLL for (int r = 1; r < kRows; r++) fetch(r);
    }
    ahead.at += ahead.step;
    HAL_UNROLL for (int i = 0; i < kRoundColumns<Step>; i += Step::kColumns) run_step(w, x, k + i, sums);
  }

  static HAL_INLINE void run_step(const Code* const* w, const Value* const* x, int64_t k, Sum* sums) {
    HAL_UNROLL for (int part = 0; part < Step::kParts * kGroup; part++) {
      // In groups of two, each of the step's parts is taken in halves. An odd token is its own partner.
      auto operand = [&](int i, int count, auto load) __attribute__((always_inline)) {
        if constexpr (kGroup == 1) return load(i);
        else return join_halves(load(2 * i), load(std::min(2 * i + 1, count - 1)), part % 2);
      };
      auto load_weights = [&](int r) __attribute__((always_inline)) { return Step::weights(w[r] + k, part / kGroup); };
      auto load_inputs = [&](int t) __attribute__((always_inline)) { return Step::inputs(x[t] + k, part / kGroup); };

      UVec weights[kWidth];
      HAL_UNROLL for (int r = 0; r < kWidth; r++) weights[r] = operand(r, kRows, load_weights);
      HAL_UNROLL for (int t = 0; t < kHeight; t++) {
        UVec inputs = operand(t, Tokens, load_inputs);
        if constexpr (Tokens > 1) pin(inputs);
        HAL_UNROLL for (int r = 0; r < kWidth; r++)
          sums[t * kWidth + r] = Step::add(sums[t * kWidth + r], weights[r], inputs);
      }
      // Reload the weights for the next part, if no register is free to keep them.
      if constexpr (kRegisters == 16 && kSums + 2 * kWidth >= kRegisters) asm volatile("" ::: "memory");
    }
  }

  // Integers are added up as integers.
  static HAL_INLINE void add_to_totals(const Sum* sums, Quad* totals) {
    HAL_UNROLL for (int quad = 0; quad < kQuads; quad++) {
      auto sum = [&](int i) { return sums[std::min(4 * quad + i, kSums - 1)]; };
      if constexpr (kGroup == 2) totals[quad] += __builtin_convertvector(sums[quad], Quad);
      else totals[quad] += __builtin_convertvector(sum_lanes(sum(0), sum(1), sum(2), sum(3)), Quad);
    }
  }
};

}  // namespace hal

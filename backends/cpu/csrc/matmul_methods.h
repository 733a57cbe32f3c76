// A step with its tiles, behind plain function pointers, so that the code around the inner loop exists once.
#pragma once

#include "matmul.h"
#include "matmul_decoders.h"
#include "vec_reduce.h"

namespace hal {

constexpr int64_t kLine = 64;  // bytes
constexpr int kMostTileRows = 8, kMostTileTokens = 8;
constexpr int64_t kMostTotals = (kMaxRows + kMostTileRows) * kMostTileTokens / 4;

// Walks over weights that are needed soon, a step for each round of the inner loop.
struct Prefetcher {
  uintptr_t at;
  int64_t step;
  int64_t gap = 0;        // if set, there is a stream for each row of the tile, this far apart
  int64_t lookahead = 0;  // if set, those streams are the tile's own rows, this far ahead
};

// Converted scales (matmul_scales.h), from the first tile's first row on. Distances are in floats.
struct TileScales {
  Groups groups;
  const float* first;
  int64_t to_offsets, to_next_row, to_next_tile;
};

// A run of tiles that share their tokens and columns.
struct Tiles {
  const char* rows[kMostTileRows];  // the first tile's, at the first column
  int64_t advance;                  // bytes from one tile's rows to the next one's
  int64_t count;
  const Input* inputs;
  int64_t column, depth;  // depth is in whole rounds, and not 0
  Quad* totals;           // each tile adds to `quads` of them
  const TileScales* scales;
};

struct Method {
  struct Shape {
    void (*run)(const Tiles&, Prefetcher&);
    void (*scatter)(const Quad* totals, int64_t tiles, const int64_t* starts, Products out);
    int64_t rows, quads;
  };

  float (*prepare)(float* row, int64_t columns);
  int64_t round_columns, value_bytes;
  int64_t depth;  // columns that are summed in registers at a time
  // The tokens of the tile that multiplies fastest, and of the tallest one that still beats two passes.
  int64_t best_tokens, most_tokens;
  Shape shapes[kMostTileTokens];  // from 1 token on

  // Weights that are slow to decode meet more tokens as plain values, which `decoded` multiplies to the same bits.
  void (*decode)(const WeightRow& row, int64_t columns, void* out) = nullptr;
  const Method* decoded = nullptr;
  bool reads_tables = false;  // an E4M3Table in place of each scale
};

const Method& choose_method(const Matrix& weights, int64_t input_dtype);

}  // namespace hal

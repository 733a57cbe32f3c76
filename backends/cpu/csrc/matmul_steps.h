// One step of a dot product for each instruction: all that the tile knows of an instruction set.
//
// A step covers one chunk of a decoder, kColumns columns in kParts parts. `weights` decodes one part, `inputs` loads
// the matching part of a row that `prepare` has rewritten in place, and `add` accumulates their products. `prepare`
// returns the factor that the row's products still need.
#pragma once

#include "matmul_decoders.h"
#include "matmul_inputs.h"

namespace hal {

template <class WeightDecoder, class InputType, class SumType, int Parts> struct BasicStep {
  using Decoder = WeightDecoder;
  using Value = InputType;
  using Sum = SumType;
  static constexpr int kParts = Parts, kPartColumns = sizeof(Vec) / sizeof(Value), kColumns = Parts * kPartColumns;
  static constexpr int kGroup = 1;  // weight rows, and tokens, that one instruction takes
  static constexpr int kRegistersPerRow = Decoder::kRegistersPerRow, kSpareRegisters = 0;
  static constexpr bool kIsOffset = false;  // whether a weight of 0 decodes to something else

  static HAL_INLINE UVec inputs(const Value* row, int part) { return read<UVec>(row + part * kPartColumns); }
};

template <class Decoder> struct FloatStep : BasicStep<Decoder, float, Vec, Decoder::kParts> {
  template <class Chunk> static HAL_INLINE UVec weights(const Chunk& chunk, int part) {
    return UVec(Decoder::floats(chunk, part));
  }
  static HAL_INLINE Vec add(Vec sum, UVec w, UVec x) { return dot_float(sum, Vec(w), Vec(x)); }

  static float prepare(float* row, int64_t columns) {
    interleave<Decoder::kFloatInterleave>(row, columns);
    return 1;
  }
};

template <class Decoder> struct BFloat16Step : BasicStep<Decoder, bf16, Vec, Decoder::kParts / 2> {
  template <class Chunk> static HAL_INLINE UVec weights(const Chunk& chunk, int part) {
    return Decoder::pairs(chunk, part);
  }
  static HAL_INLINE Vec add(Vec sum, UVec w, UVec x) { return dot_bf16(sum, w, x); }

  static float prepare(float* row, int64_t columns) {
    Decoder::order_pairs(row, columns);
    for (int64_t i = 0; i < columns; i += 2 * kLanes)
      write(row + i / 2, narrow_to_bf16(load(row + i), load(row + i + kLanes)));
    return 1;
  }
};

// For int8 without an instruction for it. Products go straight to int32, so none saturates.
struct Int16Step : BasicStep<Int8Decoder, int16_t, IVec, 1> {
  static constexpr int kSpareRegisters = 1;

  static HAL_INLINE UVec weights(const int8_t* codes, int) { return Decoder::shorts(codes); }
  static HAL_INLINE IVec add(IVec sum, UVec w, UVec x) { return dot_int16(sum, w, x); }
  static float prepare(float* row, int64_t columns) { return quantize_row<int16_t>(row, columns); }
};

// Where one operand must be unsigned, the weights gain 128 on the way in. Offsetting the inputs instead would need a
// stored sum of every weight row.
struct Int8Step : BasicStep<Int8Decoder, int8_t, IVec, 1> {
  static constexpr bool kIsOffset = kInt8DotIsUnsigned;

  static HAL_INLINE UVec zero() { return UVec{} + (kIsOffset ? 0x80808080u : 0); }
  static HAL_INLINE UVec weights(const int8_t* codes, int) { return Decoder::bytes(codes) ^ zero(); }
  static HAL_INLINE IVec add(IVec sum, UVec w, UVec x) { return dot_int8(sum, w, x); }
  static float prepare(float* row, int64_t columns) { return quantize_row<int8_t>(row, columns); }
};

// Four-bit weights against int8 inputs. Each lane sums its eight products as integers, and then scales them.
template <class Decoder> struct NibbleStep : BasicStep<Decoder, int16_t, Vec, 4> {
  static_assert(sizeof(QuantizedChunk) == 4 * sizeof(Vec));
  static constexpr int kParts = 1, kRegistersPerRow = 1, kSpareRegisters = 5;

  static HAL_INLINE auto weights(const typename Decoder::Chunk& chunk, int) { return chunk; }
  static HAL_INLINE const QuantizedChunk* inputs(const int16_t* row, int) {
    return reinterpret_cast<const QuantizedChunk*>(row);
  }
  static HAL_INLINE Vec add(Vec sum, const typename Decoder::Chunk& w, const QuantizedChunk* x) {
    const Vec products = __builtin_convertvector(dot_levels(w.even, x->even, w.odd, x->odd), Vec);
    return fma(fma(products, w.scale, w.offset * x->total), x->scale, sum);
  }
  static float prepare(float* row, int64_t columns) {
    quantize_runs(row, columns);
    return 1;
  }
};

#if defined(HAL_NEON_MATRIX)
// Arm's matrix instructions take half a vector from each of two weight rows and two tokens.
template <class Step> struct MatrixStep : Step {
  static constexpr int kGroup = 2;

  static HAL_INLINE Vec add(Vec sum, UVec w, UVec x) { return dot_rows_bf16(sum, x, w); }
  static HAL_INLINE IVec add(IVec sum, UVec w, UVec x) { return dot_rows_int8(sum, x, w); }
};
template <class Step> using Widest = MatrixStep<Step>;
#else
template <class Step> using Widest = Step;
#endif

}  // namespace hal

// One step of a dot product for each instruction: all that the tile knows of an instruction set.
//
// A step covers kColumns columns in kParts vectors. `weights` decodes one part, `inputs` loads the matching part of a
// row that `prepare` has rewritten in place, and `add` accumulates their products. `prepare` returns the factor that
// the row's products still need.
#pragma once

#include "matmul_decoders.h"
#include "vec_math.h"

namespace hal {

// Rewrites the row as integers in [-127, 127], and returns their scale: NaN if the row is not finite.
template <class Integer> float quantize(float* row, int64_t columns) {
  Vec largest{}, poison{};
  for (int64_t i = 0; i < columns; i += kLanes) {
    largest = max(abs(load(row + i)), largest);
    poison += load(row + i) * 0.0f;
  }
  const float scale = reduce_max(largest) / 127 + reduce_sum(poison);
  for (int64_t i = 0; i < columns; i += kLanes) {
    const Vec level = scale > 0 ? min(max(load(row + i) / scale, splat(-127)), splat(127)) : Vec{};
    const UVec bits = UVec(level + kRoundingShift);
    char* const to = reinterpret_cast<char*>(row) + i * sizeof(Integer);
    if constexpr (sizeof(Integer) == 2) store_halves(to, bits & 0xffff);
    else store_bytes(to, bits);
  }
  return scale;
}

template <class Decoder, class InputType, class SumType, int Parts> struct BasicStep {
  using Code = typename Decoder::Code;
  using Value = InputType;
  using Sum = SumType;
  static constexpr int kParts = Parts, kPartColumns = sizeof(Vec) / sizeof(Value), kColumns = Parts * kPartColumns;
  static constexpr int kGroup = 1;          // weight rows, and tokens, that one instruction takes
  static constexpr int kSpareRegisters = 0;  // that `add` needs
  static constexpr bool kIsOffset = false;  // whether a weight of 0 decodes to something else

  static HAL_INLINE UVec inputs(const Value* row, int part) { return read<UVec>(row + part * kPartColumns); }
};

template <class Decoder> struct FloatStep : BasicStep<Decoder, float, Vec, 2> {
  static HAL_INLINE UVec weights(const typename Decoder::Code* codes, int part) {
    return UVec(Decoder::floats(codes, part));
  }
  static HAL_INLINE Vec add(Vec sum, UVec w, UVec x) { return dot_float(sum, Vec(w), Vec(x)); }

  static float prepare(float* row, int64_t columns) {
    for (int64_t i = 0; Decoder::kEvenColumnsFirst && i < columns; i += 2 * kLanes) {
      const Vec low = load(row + i), high = load(row + i + kLanes);
      store(row + i, every_other<0>(low, high));
      store(row + i + kLanes, every_other<1>(low, high));
    }
    return 1;
  }
};

template <class Decoder> struct BFloat16Step : BasicStep<Decoder, bf16, Vec, 1> {
  static HAL_INLINE UVec weights(const typename Decoder::Code* codes, int) { return Decoder::pairs(codes); }
  static HAL_INLINE Vec add(Vec sum, UVec w, UVec x) { return dot_bf16(sum, w, x); }

  static float prepare(float* row, int64_t columns) {
    for (int64_t i = 0; i < columns; i += 2 * kLanes)
      write(row + i / 2, narrow_to_bf16(load(row + i), load(row + i + kLanes)));
    return 1;
  }
};

// For int8 without an instruction for it. Products go straight to int32, so none saturates.
template <class Decoder> struct Int16Step : BasicStep<Decoder, int16_t, IVec, 1> {
  static constexpr int kSpareRegisters = 1;

  static HAL_INLINE UVec weights(const typename Decoder::Code* codes, int) { return Decoder::shorts(codes); }
  static HAL_INLINE IVec add(IVec sum, UVec w, UVec x) { return dot_int16(sum, w, x); }
  static float prepare(float* row, int64_t columns) { return quantize<int16_t>(row, columns); }
};

// Where one operand must be unsigned, the weights gain 128 on the way in. Offsetting the inputs instead would need a
// stored sum of every weight row.
template <class Decoder> struct Int8Step : BasicStep<Decoder, int8_t, IVec, 1> {
  static constexpr bool kIsOffset = kInt8DotIsUnsigned;

  static HAL_INLINE UVec zero() { return UVec{} + (kIsOffset ? 0x80808080u : 0); }
  static HAL_INLINE UVec weights(const typename Decoder::Code* codes, int) { return Decoder::bytes(codes) ^ zero(); }
  static HAL_INLINE IVec add(IVec sum, UVec w, UVec x) { return dot_int8(sum, w, x); }
  static float prepare(float* row, int64_t columns) { return quantize<int8_t>(row, columns); }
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

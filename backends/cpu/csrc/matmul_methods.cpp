// Which decoder and which step each kind of matrix gets.
#include "matmul_methods.h"

#include "matmul_tables.h"
#include "matmul_tile.h"

namespace hal {
namespace {

// A token's inputs that are summed in registers at a time: a tile's then stay in L1, and int32 cannot overflow.
constexpr int64_t kDepthBytes = kRegisters == 32 ? 4096 : 8192;
// Decoded weights take more of the way from L2, so less is left for inputs.
constexpr int64_t kDecodedDepthBytes = 4096;

template <class Step, int Tokens> constexpr Method::Shape shape_of() {
  using T = Tile<Step, Tokens>;
  static_assert(ceil_div(kMaxRows, T::kRows) * T::kQuads <= kMostTotals);
  return {T::run, scatter<Tokens, T::kRows, Step::kGroup, T::kQuads>, T::kRows, T::kQuads};
}

template <class Step, size_t... I>
constexpr Method make_method(int64_t depth_bytes, int64_t best_tokens, std::index_sequence<I...>) {
  constexpr int64_t value_bytes = sizeof(typename Step::Value);
  return {Step::prepare, kRoundColumns<Step>, value_bytes,  depth_bytes / value_bytes,
          best_tokens,   sizeof...(I),        {shape_of<Step, I + 1>()...}};
}

template <class Step> constexpr Method plain_method(int64_t depth_bytes) {
  constexpr int best_tokens = Step::kGroup == 2 ? 8 : kRegisters == 32 ? 6 : 4 - Step::kSpareRegisters;
  return make_method<Step>(depth_bytes, best_tokens, std::make_index_sequence<kRegisters == 32 ? 8 : 5>{});
}
template <class Step, int64_t DepthBytes = kDepthBytes> constexpr Method kPlain = plain_method<Step>(DepthBytes);

template <class Step> void decode_row(const WeightRow& row, int64_t columns, void* out) {
  const Groups groups = row.groups;
  const WeightRow local{row.codes, row.scales, row.offsets, groups};  // which the stores cannot alias
  for (int64_t k = 0; k < columns; k += Step::kColumns) {
    const auto chunk = Step::Decoder::open(local, k);
    HAL_UNROLL for (int part = 0; part < Step::kParts; part++)
      write(static_cast<typename Step::Value*>(out) + k + part * Step::kPartColumns, Step::weights(chunk, part));
  }
}

// A few tokens decode in registers. The tall tiles of Arm's matrix instructions leave no registers for that.
template <class Step, class DecodedStep> constexpr Method grouped_method() {
  constexpr int tokens = DecodedStep::kGroup == 2 ? 0 : 4;
  Method method = make_method<Step>(kDecodedDepthBytes, tokens, std::make_index_sequence<tokens>{});
  method.decode = decode_row<Step>;
  method.reads_tables = std::is_same_v<typename Step::Decoder, E4M3TableDecoder>;
  method.decoded = &kPlain<DecodedStep, kDecodedDepthBytes>;
  return method;
}
template <class Step, class DecodedStep> constexpr Method kGrouped = grouped_method<Step, DecodedStep>();

template <class Decoder>
constexpr Method kNibbles = make_method<NibbleStep<Decoder>>(kDepthBytes, 4, std::make_index_sequence<4>{});

template <class Decoder> const Method& bfloat16_method() {
  if constexpr (Decoder::kIsGrouped) return kGrouped<BFloat16Step<Decoder>, Widest<BFloat16Step<BFloat16Decoder>>>;
  else return kPlain<Widest<BFloat16Step<Decoder>>>;
}

// The decoder that takes `Decoder`'s place, if one of matmul_tables.h does.
template <class Decoder> const Method& best_bfloat16_method(const Matrix& weights) {
  if constexpr (!kHasTables || !Decoder::kIsGrouped) {
    return bfloat16_method<Decoder>();
  } else if constexpr (Decoder::kBits == 8) {
    const bool rows_share_scales = weights.group_rows > 1 || !weights.scales.data;
    return rows_share_scales ? bfloat16_method<E4M3TableDecoder>() : bfloat16_method<Decoder>();
  } else {
    constexpr bool has_offsets = !std::is_same_v<Decoder, SignedNibbleDecoder>;
    if constexpr (!has_offsets)  // no format has zero points in such small groups
      if (weights.group_columns == 16) return bfloat16_method<NibbleTableDecoder<4, false>>();
    if (weights.group_columns == 32) return bfloat16_method<NibbleTableDecoder<2, has_offsets>>();
    return bfloat16_method<NibbleTableDecoder<1, has_offsets>>();
  }
}

template <class Decoder> const Method& float_method(const Matrix& weights, int64_t input_dtype) {
  if constexpr (kHasBFloat16Dot)
    if (input_dtype == kBFloat16) return best_bfloat16_method<Decoder>(weights);
  if constexpr (Decoder::kIsGrouped) return kGrouped<FloatStep<Decoder>, FloatStep<PlainDecoder<float>>>;
  else return kPlain<FloatStep<Decoder>>;
}

}  // namespace

const Method& choose_method(const Matrix& weights, int64_t input_dtype) {
  switch (weights.codes.dtype) {
    case kInt8:
      if (weights.quantize_input) return kPlain<std::conditional_t<kHasInt8Dot, Widest<Int8Step>, Int16Step>>;
      return float_method<Int8Decoder>(weights, input_dtype);
    case kE4M3: return float_method<E4M3Decoder>(weights, input_dtype);
    case kE2M1:
      if (weights.quantize_input) return kNibbles<NibbleDecoder<true>>;
      return float_method<SignedNibbleDecoder>(weights, input_dtype);
    case kUInt4:
      if (weights.quantize_input) return kNibbles<NibbleDecoder<false>>;
      if (weights.zeros.data) return float_method<NibbleDecoder<false>>(weights, input_dtype);
      return float_method<SignedNibbleDecoder>(weights, input_dtype);
    case kBFloat16: return float_method<BFloat16Decoder>(weights, input_dtype);
    case kFloat16: return kPlain<FloatStep<PlainDecoder<f16>>>;
    default: return kPlain<FloatStep<PlainDecoder<float>>>;
  }
}

}  // namespace hal

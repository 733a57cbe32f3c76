#include "matmul_scales.h"

namespace hal {
namespace {

struct e4m3 { uint8_t bits; };
struct e8m0 { uint8_t bits; };

using hal::load;
HAL_INLINE IVec load_unsigned(const void* p) { return load_bytes(static_cast<const int8_t*>(p)) & 0xff; }
HAL_INLINE Vec load(const uint8_t* p) { return __builtin_convertvector(load_unsigned(p), Vec); }
HAL_INLINE Vec load(const e8m0* p) { return Vec(load_unsigned(p) << 23); }  // the smallest, 2^-127, becomes 0
HAL_INLINE Vec e4m3_magnitude(IVec bits) {
  return bits < 8 ? __builtin_convertvector(bits, Vec) * 0x1p-9f : Vec((bits + (120 << 3)) << 20);
}
HAL_INLINE Vec load(const e4m3* p) {
  const IVec bits = load_unsigned(p);
  return Vec(UVec(e4m3_magnitude(bits & 0x7f)) | UVec(bits & 0x80) << 24);
}

template <class T> HAL_INLINE Vec load_some(const T* p, int64_t remaining) {
  if (remaining >= kLanes) return load(p);
  T padded[kLanes] = {};
  if (remaining > 0) std::memcpy(padded, p, remaining * sizeof(T));
  return load(padded);
}

// Converts `count` scales, and pads them with zeros to `width` and on to a whole vector.
template <class T>
void convert_run(const Matrix& weights, const char* stored, const uint8_t* zeros, int64_t count, int64_t width,
                 float* scales, float* offsets) {
  const int64_t code = weights.codes.dtype;
  const bool has_offsets = weights.has_offsets();
  const float factor = code == kE4M3 ? kE4M3Factor : (code == kE2M1 ? 0.5f : 1) / (has_offsets ? 1 : kTopByteFactor);
  const Vec usual_zero = splat(code == kE2M1 ? kE2M1Zero : 8);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec scale = load_some(reinterpret_cast<const T*>(stored) + i, count - i) * factor;
    store(scales + i, scale);
    if (has_offsets) store(offsets + i, -scale * (zeros ? load_some(zeros + i, count - i) : usual_zero));
  }
}

auto converter(int64_t dtype) {
  if (dtype == kE8M0) return convert_run<e8m0>;
  if (dtype == kE4M3) return convert_run<e4m3>;
  return with_float_type(dtype, [](auto type) { return convert_run<decltype(type)>; });
}

}  // namespace

Groups Scales::groups() const {
  // A table is half as many floats as its group has columns; with no scales, one table serves them all.
  const int shift = !as_tables_ ? __builtin_ctzll(weights_.group_columns) : weights_.scales.data ? 1 : 62;
  static constexpr int8_t kDoubledE2M1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  static constexpr int8_t kInt4[16] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
  Groups groups{shift, as_tables_ ? IVec{} : iota() * 8 >> shift, {}, __builtin_convertvector(iota(), Vec)};
  std::memcpy(groups.levels, weights_.codes.dtype == kE2M1 ? kDoubledE2M1 : kInt4, sizeof groups.levels);
  if (!weights_.has_offsets()) groups.table_levels = load(groups.levels) * kTopByteFactor;
  return groups;
}

void Scales::make_tables(Rows rows, float* out) const {
  if constexpr (kHasTables) {
    const Matrix& w = weights_;
    Vec magnitudes[8];
    HAL_UNROLL for (int i = 0; i < 8; i++) magnitudes[i] = e4m3_magnitude(iota() + i * kLanes) / kE4M3Factor;
    const UVec even_bytes = UVec(iota()) * 0x08080808u + 0x06040200u;

    const int64_t count = floats() / kTableFloats;
    Vec scales = splat(kE4M3Factor);
    for (int64_t group = 0; group < count; group++) {
      if (w.scales.data && group % kLanes == 0) {
        const char* const stored = w.scales.row(rows.matrix, rows.first / w.group_rows);
        converter(w.scales.dtype)(w, stored + group * element_size(w.scales.dtype), nullptr, count - group, kLanes,
                                  reinterpret_cast<float*>(&scales), nullptr);
      }
      E4M3Table table;
      const Vec scale = splat(scales[group % kLanes]);
      HAL_UNROLL for (int half = 0; half < 2; half++) {
        const Vec* const own = magnitudes + 4 * half;
        const UVec weights[2] = {narrow_to_bf16(own[0] * scale, own[1] * scale),
                                 narrow_to_bf16(own[2] * scale, own[3] * scale)};
        table.low[half] = look_up_bytes(weights, even_bytes);
        table.high[half] = look_up_bytes(weights, even_bytes + 0x01010101u);
      }
      write(out + group * kTableFloats, table);
    }
  }
}

void Scales::convert(Rows rows, float* out) const {
  if (as_tables_) return make_tables(rows, out);
  const Matrix& w = weights_;
  const int64_t width = row_floats(), count = ceil_div(w.columns, w.group_columns);
  if (!w.scales.data) {  // the row's scale is all there is
    std::fill_n(out, rows.count * width, kE4M3Factor);
    return;
  }

  const auto run = converter(w.scales.dtype);
  auto zeros = [&](int64_t row) {
    return w.zeros.data ? reinterpret_cast<const uint8_t*>(w.zeros.row(rows.matrix, row)) : nullptr;
  };
  auto is_dense = [&](const Stack& stack) { return !stack.data || stack.row_stride == width; };
  if (w.group_rows == 1 && count == width && is_dense(w.scales) && is_dense(w.zeros)) {
    const int64_t all = rows.count * width;
    return run(w, w.scales.row(rows.matrix, rows.first), zeros(rows.first), all, all, out, out + floats());
  }
  const float* converted = nullptr;
  for (int64_t row = rows.first; row < rows.first + rows.count; row++, out += width) {
    if (converted && (row & (w.group_rows - 1))) {
      // Only e4m3 has tall groups, and it has no offsets.
      for (int64_t i = 0; i < width; i += kLanes) store(out + i, load(converted + i));
    } else {
      const int64_t group = row >> __builtin_ctzll(w.group_rows);
      run(w, w.scales.row(rows.matrix, group), zeros(group), count, width, out, out + floats());
      converted = out;
    }
  }
}

void Scales::prefetch(Rows rows) const {
  for (const Stack* stack : {&weights_.scales, &weights_.zeros}) {
    if (!stack->data || weights_.group_rows > 1) continue;
    const char* const first = stack->row(rows.matrix, rows.first);
    const int64_t bytes = std::min(rows.count * stack->row_stride, floats()) * element_size(stack->dtype);
    for (int64_t i = 0; i < bytes + 63; i += 64) __builtin_prefetch(first + i, 0, 2);
  }
}

}  // namespace hal

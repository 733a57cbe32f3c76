#include "matmul_scales.h"

namespace hal {
namespace {

struct e4m3 { uint8_t bits; };
struct e8m0 { uint8_t bits; };

using hal::load;
HAL_INLINE IVec load_unsigned(const void* p) { return load_bytes(static_cast<const int8_t*>(p)) & 0xff; }
HAL_INLINE Vec load(const uint8_t* p) { return __builtin_convertvector(load_unsigned(p), Vec); }
HAL_INLINE Vec load(const e8m0* p) { return Vec(load_unsigned(p) << 23); }  // the smallest, 2^-127, becomes 0
HAL_INLINE Vec load(const e4m3* p) {
  const IVec bits = load_unsigned(p), magnitude = bits & 0x7f;
  const Vec subnormal = __builtin_convertvector(magnitude, Vec) * 0x1p-9f, normal = Vec((magnitude + (120 << 3)) << 20);
  return Vec(UVec(magnitude < 8 ? subnormal : normal) | UVec(bits & 0x80) << 24);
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

void Scales::convert(Rows rows, float* out) const {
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

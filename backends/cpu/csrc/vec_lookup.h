// Picking bytes and lanes, for the decoders of compressed weights.
#pragma once

#include "vec.h"

namespace hal {

// Each byte of `indices`, which is below 16, becomes that entry of the table.
HAL_INLINE UVec look_up_bytes(const int8_t (&table)[16], UVec indices) {
#if defined(HAL_AVX512)
  return UVec(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), __m512i(indices)));
#elif defined(HAL_AVX2)
  return UVec(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)), __m256i(indices)));
#elif defined(HAL_NEON)
  return vreinterpretq_u32_u8(vqtbl1q_u8(read<uint8x16_t>(table), vreinterpretq_u8_u32(indices)));
#else
  uint8_t bytes[sizeof indices];
  write(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return read<UVec>(bytes);
#endif
}

// Each 16 bits of `indices` become that one of the table's 2 * kLanes entries. Higher bits of an index are ignored.
HAL_INLINE UVec look_up_halves(UVec table, UVec indices) {
#if defined(HAL_AVX512)
  return UVec(_mm512_permutexvar_epi16(__m512i(indices), __m512i(table)));
#else
  uint16_t entries[2 * kLanes], halves[2 * kLanes];
  write(entries, table);
  write(halves, indices);
  for (uint16_t& half : halves) half = entries[half % (2 * kLanes)];
  return read<UVec>(halves);
#endif
}

// The same in a table of two vectors.
HAL_INLINE UVec look_up_halves(UVec low, UVec high, UVec indices) {
#if defined(HAL_AVX512)
  return UVec(_mm512_permutex2var_epi16(__m512i(low), __m512i(indices), __m512i(high)));
#else
  const UVec is_high = (indices / (2 * kLanes) & 0x00010001u) * 0xffff;
  return (look_up_halves(low, indices) & ~is_high) | (look_up_halves(high, indices) & is_high);
#endif
}

// Half a vector from memory, in both halves of the result.
HAL_INLINE UVec read_twice(const void* from) {
#if defined(HAL_AVX512)
  return UVec(_mm512_broadcast_i64x4(read<__m256i>(from)));
#else
  const HalfBits both[2] = {read<HalfBits>(from), read<HalfBits>(from)};
  return read<UVec>(both);
#endif
}

// Each byte of `indices` becomes that byte of two vectors. Higher bits of an index are ignored.
HAL_INLINE UVec look_up_bytes(const UVec (&table)[2], UVec indices) {
#if defined(HAL_AVX512) && defined(__AVX512VBMI__)
  return UVec(_mm512_permutex2var_epi8(__m512i(table[0]), __m512i(indices), __m512i(table[1])));
#else
  uint8_t bytes[sizeof indices];
  write(bytes, indices);
  for (uint8_t& byte : bytes) byte = reinterpret_cast<const uint8_t*>(table)[byte % sizeof table];
  return read<UVec>(bytes);
#endif
}

// Moves one byte of each lane to another place in it, and clears the rest.
HAL_INLINE UVec move_byte(UVec x, int from, int to) {
  if (from == to) return x & 0xffu << 8 * to;
  if (from == 3 && to == 0) return x >> 24;
  if (from == 0 && to == 3) return x << 24;
  [[maybe_unused]] const UVec order = UVec(iota() % 4 * 4 + from) << 8 * to | (0x80808080u & ~(0xffu << 8 * to));
#if defined(HAL_AVX512)
  return UVec(_mm512_shuffle_epi8(__m512i(x), __m512i(order)));
#elif defined(HAL_AVX2)
  return UVec(_mm256_shuffle_epi8(__m256i(x), __m256i(order)));
#elif defined(HAL_NEON)
  return vreinterpretq_u32_u8(vqtbl1q_u8(vreinterpretq_u8_u32(x), vreinterpretq_u8_u32(order)));
#else
  return (x >> 8 * from & 0xff) << 8 * to;
#endif
}

// Lane i takes values[indices[i]]. Indices are below kLanes / 2, and a whole vector of values is readable.
HAL_INLINE Vec spread(const float* values, IVec indices) {
#if defined(HAL_AVX512)
  return _mm512_permutexvar_ps(__m512i(indices), load(values));
#elif defined(HAL_AVX2)
  return _mm256_permutevar_ps(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(values)), __m256i(indices));
#elif defined(HAL_NEON)
  const UVec bytes = UVec(indices) * 0x04040404u + 0x03020100u;
  return vreinterpretq_f32_u8(vqtbl1q_u8(read<uint8x16_t>(values), vreinterpretq_u8_u32(bytes)));
#else
  Vec result;
  for (int i = 0; i < kLanes; i++) result[i] = values[indices[i]];
  return result;
#endif
}

// The low or the high half of 2 * kLanes float16.
HAL_INLINE Vec widen_f16(const UVec& halves, int high) {
#if defined(HAL_AVX512)
  const __m512i both = __m512i(halves);
  return _mm512_cvtph_ps(high ? _mm512_extracti64x4_epi64(both, 1) : _mm512_castsi512_si256(both));
#elif defined(HAL_AVX2)
  // From memory: on Zen 3, extracting half a register and converting that takes three times as long.
  Vec floats;
  asm("vcvtph2ps %1, %0" : "=x"(floats) : "m"(reinterpret_cast<const __m128i*>(&halves)[high]));
  return floats;
#elif defined(HAL_NEON)
  const float16x8_t both = vreinterpretq_f16_u32(halves);
  return high ? vcvt_high_f32_f16(both) : vcvt_f32_f16(vget_low_f16(both));
#else
  f16 parts[2 * kLanes];
  write(parts, halves);
  return load(parts + high * kLanes);
#endif
}

}  // namespace hal

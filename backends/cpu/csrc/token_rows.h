// A caller's [tokens, width] tensor of any float dtype, read and written a row at a time as float32.
#pragma once

#include "runtime.h"

namespace hal {

struct TokenRows {
  void* data;
  int64_t dtype, stride;

  TokenRows from(int64_t token, int64_t column = 0) const { return {at(token, column), dtype, stride}; }
  void* at(int64_t token, int64_t column) const {
    return static_cast<char*>(data) + (token * stride + column) * element_size(dtype);
  }
  void read(int64_t token, int64_t count, float* to) const {
    with_float_type(dtype, [&](auto type) { convert(static_cast<decltype(type)*>(at(token, 0)), to, count); });
  }
  void write(int64_t token, int64_t column, int64_t count, const float* from) const {
    with_float_type(dtype, [&](auto type) { convert(from, static_cast<decltype(type)*>(at(token, column)), count); });
  }
};

// Runs `body(row, thread)` for each row of a cheap pass, on other threads only if there is enough to repay waking them.
template <class Body> inline void for_each_row(int64_t threads, int64_t rows, int64_t width, Body body) {
  const int64_t batch = ceil_div(16384, width);
  parallel_for(threads, ceil_div(rows, batch), [&](int64_t task, int64_t thread) {
    for (int64_t row = task * batch; row < std::min(rows, (task + 1) * batch); row++) body(row, thread);
  });
}

// Tokens to process at a time: as many as `scratch_bytes` allow but at least `fewest`, in chunks of even size.
inline int64_t chunk_tokens(int64_t tokens, int64_t bytes_per_token, int64_t scratch_bytes, int64_t fewest) {
  const int64_t most = std::max(scratch_bytes / bytes_per_token, fewest);
  return tokens <= most ? std::max<int64_t>(tokens, 1) : ceil_div(tokens, ceil_div(tokens, most));
}

}  // namespace hal

// What every kernel shares: the shape of the C ABI, element types, scratch memory and threads.
//
// An entry point is `HAL_EXPORT int hal_name(const Plan* plan, ...)`. The plan holds what is fixed at build time, with
// nested structs by value; every other argument is a pointer into a tensor or an int64_t. Strides count elements.
// Python checks shapes and dtypes; values that index memory are checked here. Nothing throws.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "task_log.h"
#include "vec.h"

#define HAL_EXPORT extern "C" __attribute__((visibility("default")))

namespace hal {

enum Status : int { kOk = 0, kOutOfMemory = 1 };

// Mirrored by DTYPE_CODES in _native.py and BYTE_CODES in _plans.py.
enum DType : int64_t { kFloat32, kBFloat16, kFloat16, kInt8, kE4M3, kE2M1, kUInt4, kE8M0, kUInt8 };

// Calls `body(T{})` with the element type of a float dtype.
template <class Body> HAL_INLINE auto with_float_type(int64_t dtype, Body body) {
  if (dtype == kBFloat16) return body(bf16{});
  if (dtype == kFloat16) return body(f16{});
  return body(float{});
}

// Two four-bit codes make one element.
constexpr int64_t element_size(int64_t dtype) { return dtype == kFloat32 ? 4 : dtype < kInt8 ? 2 : 1; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Uninitialised, cache-line-aligned memory for one call. It is null if the allocation failed: return kOutOfMemory.
template <class T> class Scratch {
 public:
  explicit Scratch(int64_t count) {
    void* memory = nullptr;
    size_t bytes;
    if (!__builtin_mul_overflow(std::max<int64_t>(count, 1), sizeof(T), &bytes) && !posix_memalign(&memory, 64, bytes))
      data_ = static_cast<T*>(memory);
  }
  ~Scratch() { std::free(data_); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  operator T*() const { return data_; }

 private:
  T* data_ = nullptr;
};

// Runs `body(task, thread)` for each task in [0, tasks) on torch's OpenMP threads, handing tasks out in order as
// threads come free. It ends in the only kind of barrier that the kernels have.
template <class Body> inline void parallel_for(int64_t threads, int64_t tasks, Body body) {
  // All threads or one: libgomp ends and restarts pool threads whenever a team's size changes.
  const bool is_shared = tasks > 1 && threads > 1;
  if (run_and_log(is_shared, tasks, body)) return;
  std::atomic<int64_t> taken{0};
  auto work = [&](int64_t thread, int64_t team) __attribute__((noinline)) {
    // The first round needs no counter, for which a hundred threads would queue.
    for (int64_t task = thread; task < tasks; task = team + taken.fetch_add(1, std::memory_order_relaxed)) {
      body(task, thread);
      if (tasks <= team) break;
    }
  };
#ifdef _OPENMP
  if (is_shared) {
#pragma omp parallel num_threads(int(threads))
    work(omp_get_thread_num(), omp_get_num_threads());
    return;
  }
#endif
  work(0, 1);
}

}  // namespace hal

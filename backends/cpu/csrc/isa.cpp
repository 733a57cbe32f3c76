// Tells the loader which builds of the library this processor can run. It asks the plain build.
#include "runtime.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

// Their names, best first.
HAL_EXPORT const char* hal_runnable_isas() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "plain";
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!avx512) return "avx2 plain";
#ifdef HAL_KNOWS_AVX512_BF16
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni") &&
      __builtin_cpu_supports("avx512vbmi"))
    return "avx512_bf16 avx512 avx2 plain";
#endif
  return "avx512 avx2 plain";
#elif defined(__aarch64__)
#if defined(__linux__)
  constexpr unsigned long kDotProduct = 1 << 20, kI8mm = 1 << 13, kBf16 = 1 << 14;  // older headers lack the names
  const bool dot = getauxval(AT_HWCAP) & kDotProduct;
  const bool matrix = (getauxval(AT_HWCAP2) & kI8mm) && (getauxval(AT_HWCAP2) & kBf16);
#elif defined(__APPLE__)
  auto has = [](const char* feature) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value;
  };
  const bool dot = has("hw.optional.arm.FEAT_DotProd");
  const bool matrix = has("hw.optional.arm.FEAT_I8MM") && has("hw.optional.arm.FEAT_BF16");
#else
  const bool dot = false, matrix = false;
#endif
  if (!dot) return "neon plain";
  return matrix ? "neon_bf16 neon_dot neon plain" : "neon_dot neon plain";
#else
  return "plain";
#endif
}

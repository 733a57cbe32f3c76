#ifdef HAL_COUNT_TASKS
#include "runtime.h"

HAL_EXPORT void hal_start_task_log() { hal::task_log = {{}, 0, 0, true}; }

// Returns the log's entries, which last until it starts again.
HAL_EXPORT const int64_t* hal_stop_task_log(int64_t* count) {
  hal::task_log.is_on = false;
  *count = hal::task_log.entries.size();
  return hal::task_log.entries.data();
}
#endif

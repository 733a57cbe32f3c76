// With HAL_COUNT_TASKS, a record of how calls share their work out, so that a test can judge that for any number of
// threads without having them. Other builds record nothing.
#pragma once

#include <cstdint>

#ifdef HAL_COUNT_TASKS
#include <vector>
#endif

namespace hal {

#ifdef HAL_COUNT_TASKS
// Pairs of a phase and one task's work. A phase is a `parallel_for`, numbered from 1, and negative if it ran alone.
struct TaskLog {
  std::vector<int64_t> entries;
  int64_t phases = 0, work = 0;
  bool is_on = false;  // while it is, tasks run one after another
};
inline TaskLog task_log;

// Counts work, in any unit that suits the kernel, towards the running task.
inline void count_work(int64_t amount) {
  if (task_log.is_on) task_log.work += amount;
}

// Returns false, having done nothing, unless the log is on.
template <class Body> bool run_and_log(bool is_shared, int64_t tasks, Body body) {
  if (!task_log.is_on) return false;
  const int64_t phase = ++task_log.phases;
  for (int64_t task = 0; task < tasks; task++) {
    task_log.work = 0;
    body(task, 0);
    task_log.entries.insert(task_log.entries.end(), {is_shared ? phase : -phase, task_log.work});
  }
  return true;
}
#else
inline void count_work(int64_t) {}
template <class Body> bool run_and_log(bool, int64_t, Body) { return false; }
#endif

}  // namespace hal

// How the weight rows of a call are cut into tasks.
#pragma once

#include "matmul.h"

namespace hal {

// With few tokens memory is the limit, and every new stream of weights starts slowly, so tasks are long. With many,
// they are short enough for their products to stay in L2, which is larger on processors with AVX-512.
constexpr int64_t most_task_rows(int64_t tokens_per_matrix) {
  return tokens_per_matrix <= (kLanes == 16 ? 64 : 16) ? kMaxRows : tokens_per_matrix <= 64 ? 512 : 256;
}
constexpr int64_t product_stride(int64_t most_rows) { return most_rows + 16; }

// Lays the rows of some matrices end to end, and cuts them into tasks of equal length.
class Partition {
 public:
  Partition(int64_t matrices, int64_t rows, int64_t most_rows, int64_t threads)
      : rows_(rows), most_rows_(most_rows), units_each_(ceil_div(rows, kUnit)), units_(matrices * units_each_) {
    tasks_ = matrices * ceil_div(rows, most_rows);
    // When tasks are few, only a whole number of rounds lets the threads finish together.
    if (tasks_ < 16 * threads) tasks_ = std::min(round_up(tasks_, threads), units_);
  }

  int64_t tasks() const { return tasks_; }

  // Calls `body(rows)` for each matrix that the task has rows of.
  template <class Body> void for_each_piece(int64_t task, Body body) const {
    const int64_t end = (task + 1) * units_ / tasks_;
    for (int64_t unit = task * units_ / tasks_; unit < end;) {
      const int64_t first = unit % units_each_;
      const int64_t count = std::min({end - unit, units_each_ - first, most_rows_ / kUnit});
      body(Rows{unit / units_each_, first * kUnit, std::min(count * kUnit, rows_ - first * kUnit)});
      unit += count;
    }
  }

 private:
  static constexpr int64_t kUnit = 4;  // the rows of a tile

  int64_t rows_, most_rows_, units_each_, units_, tasks_;
};

}  // namespace hal

// Splits the rows of a sparse or a dense matrix into tasks of about equal work.
#pragma once

#include <algorithm>
#include <numeric>

#include "core/view.hpp"
#include "cpu/parallel.hpp"

namespace spmul::cpu {

/// Whole rows. Each costs 1, plus its share of `prefix`, which has rows + 1 running totals.
class RowTasks {
 public:
  RowTasks(const std::int64_t* prefix, std::int64_t rows) : prefix_(prefix), rows_(rows) {}

  [[nodiscard]] std::int64_t count() const { return ceil_div(prefix_[rows_] + rows_, work_); }

  /// Empty if the task falls inside one long row.
  Range operator[](std::int64_t task) const { return {first_row(task), first_row(task + 1)}; }

 private:
  [[nodiscard]] std::int64_t first_row(std::int64_t task) const {
    const auto is_earlier = [&](const std::int64_t& total) { return total + (&total - prefix_) < task * work_; };
    return std::partition_point(prefix_, prefix_ + rows_, is_earlier) - prefix_;
  }

  static constexpr std::int64_t most_tasks = 1 << 14;

  const std::int64_t* prefix_;
  std::int64_t rows_;
  std::int64_t work_ = std::max(task_work, prefix_[rows_] / most_tasks);
};

/// Calls body(row) for each row, on all threads.
template <class Body>
void for_each_row(const std::int64_t* prefix, std::int64_t rows, const Body& body) {
  const RowTasks tasks(prefix, rows);
  parallel_for(tasks.count(), [&](std::int64_t task, int /*thread*/) {
    const Range range = tasks[task];
    for (std::int64_t row = range.begin; row < range.end; ++row) body(row);
  });
}

/// Calls body(row, range of columns) over all of a view, on all threads.
template <class Body>
void for_each_run(const View& view, const Body& body) {
  for_each_range(view.rows * view.cols, 1, [&](Range elements) {
    for (std::int64_t row = elements.begin / view.cols; row * view.cols < elements.end; ++row) {
      const std::int64_t first = row * view.cols;
      body(row, Range{std::max<std::int64_t>(elements.begin - first, 0), std::min(elements.end - first, view.cols)});
    }
  });
}

/// Turns the length of each row r, held in offsets[r + 1], into offsets. Returns their sum.
inline std::int64_t lengths_to_offsets(std::int64_t* offsets, std::int64_t rows) {
  offsets[0] = 0;
  std::partial_sum(offsets, offsets + rows + 1, offsets);
  return offsets[rows];
}

}  // namespace spmul::cpu

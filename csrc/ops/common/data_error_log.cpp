#include "ops/common/data_error_log.h"

#include <sstream>

namespace torchext {

void record_error(DataErrorLog* log, DataError error, int64_t row_index, double value) {
  log->add(error, row_index, value);
}

void DataErrorLog::add(DataError error, int64_t row_index, double value) {
  const std::lock_guard lock(mutex_);
  if (row_index >= row_index_) return;
  row_index_ = row_index;
  error_ = error;
  value_ = value;
}

void DataErrorLog::throw_if_any(Shape row_shape, int64_t class_count) const {
  if (row_index_ == INT64_MAX) return;
  std::vector<int64_t> index(row_shape.size());
  for (int64_t d = index.size(), quotient = row_index_; d-- > 0; quotient /= row_shape[d])
    index[d] = quotient % row_shape[d];
  std::ostringstream message;
  message.precision(16);
  message << get_error_message(error_) << ", got " << value_ << " at row "
          << (index.size() > 1 ? to_string(index) : std::to_string(row_index_));
  if (error_ > DataError::kPromptLength) throw std::invalid_argument(message.str());
  if (error_ != DataError::kPromptLength) message << " with class_count = " << class_count;
  throw std::out_of_range(message.str());
}

}  // namespace torchext

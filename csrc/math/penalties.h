// Logit biases, and the repetition, presence and frequency penalties. A backend collects each
// class's ClassHistory in a hash table, and then updates each of those logits once.
#pragma once

#include "core/row_layout.h"
#include "math/common/class_hash.h"

namespace torchext {

inline constexpr int64_t kNoClass = -1;

struct ClassHistory {
  int64_t class_index;
  double bias;  // Summed in the order of bias_index.
  uint32_t prompt_count, generated_count;
};

// One row's options. So few logits change that float64 costs little.
struct Penalties {
  int64_t prompt_length;
  double repetition, presence, frequency;

  // Without branches, since a logit's sign is unpredictable.
  TORCHEXT_INLINE double apply(double logit, const ClassHistory& history) const {
    const double x = logit + history.bias;
    const double factors[] = {1, repetition};
    const bool is_repeated = history.prompt_count | history.generated_count;
    return x * factors[is_repeated & (x <= 0)] / factors[is_repeated & (x > 0)] -
           (presence * (history.generated_count > 0) + frequency * history.generated_count);
  }
};

// `input` is updated in place.
struct PenaltyParams : RowLayout {
  // Of token_count + bias_count, so that counts and slot indices fit in 32 bits.
  static constexpr int64_t kMaxEntryCount = 1 << 29;

  TensorRef token_ids, bias_index, bias_value;
  int64_t token_count = 0, bias_count = 0;  // For each row.
  TensorRef prompt_lengths, repetition_penalty, presence_penalty, frequency_penalty;

  // The most classes that a row can update.
  TORCHEXT_INLINE int64_t get_max_history_count() const {
    return token_count + bias_count < class_count ? token_count + bias_count : class_count;
  }

  TORCHEXT_INLINE Penalties read_penalties(const RowCoordinates& row) const {
    const auto read = [&](const TensorRef& ref, double lower_bound, DataError error) {
      const double value = ref.load_float<double>(ref.get_offset(row));
      if (!(value > lower_bound && value < infinity<double>())) report_error(error, row, value);
      return value;
    };
    const int64_t prompt_length = prompt_lengths.load_integer(prompt_lengths.get_offset(row));
    if (prompt_length < 0 || prompt_length > token_count)
      report_error(DataError::kPromptLength, row, double(prompt_length));
    return {prompt_length, read(repetition_penalty, 0, DataError::kRepetitionPenalty),
            read(presence_penalty, -infinity<double>(), DataError::kPresencePenalty),
            read(frequency_penalty, -infinity<double>(), DataError::kFrequencyPenalty)};
  }

  // Negative for padding, and for a token without a logit, such as an image's placeholder.
  TORCHEXT_INLINE int64_t read_token_id(const RowCoordinates& row, int64_t i) const {
    const int64_t token_id = token_ids.load_integer(token_ids.get_offset(row, i));
    return token_id < class_count ? token_id : kNoClass;
  }

  // Negative for padding.
  TORCHEXT_INLINE int64_t read_bias_index(const RowCoordinates& row, int64_t i) const {
    const int64_t class_index = bias_index.load_integer(bias_index.get_offset(row, i));
    if (class_index < class_count) return class_index;
    report_error(DataError::kBiasIndex, row, double(class_index));
    return kNoClass;
  }

  TORCHEXT_INLINE double read_bias_value(const RowCoordinates& row, int64_t i) const {
    return bias_value.load_float<double>(bias_value.get_offset(row, i));
  }
};

}  // namespace torchext

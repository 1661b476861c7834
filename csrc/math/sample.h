// The parameters of sampling from logits, and their validation.
#pragma once

#include "math/sampling/cap_and_mask.h"
#include "math/sampling/draft.h"
#include "math/sampling/params.h"
#include "math/sampling/weights.h"

namespace torchext {

struct LogitSamplingParams : SamplingParams {
  TensorRef temperature, top_k, top_p, min_p, seed, seed_offset;
  bool has_batch_seed = false;  // One seed serves all rows, which then differ by their index.
  TensorRef threshold, tie_end_index;  // Optional outputs.
  // An optional output, which requires those two: each row's classes that pass the filters, most
  // likely first, and then -1.
  TensorRef support;
  int64_t support_size = 0;
  CapAndMask cap_and_mask;
  Draft draft;
  // The samples of a row that cannot be sampled, which is also an error unless allows_invalid_rows.
  int64_t invalid_index = -1;
  bool allows_invalid_rows = false;

  TORCHEXT_INLINE Filters read_filters(const RowCoordinates& row) const {
    const auto read = [&](const TensorRef& option, double limit, DataError error) {
      const double value = option.load_float<double>(option.get_offset(row));
      if (value >= 0 && value <= limit) return value;
      report_error(error, row, value);
      return 1.0;
    };
    const int64_t k = top_k.load_integer(top_k.get_offset(row));
    const Filters filters{read(temperature, Limits<double>::max(), DataError::kSamplingTemperature),
                          k > 0 && k < class_count ? k : 0, read(top_p, 1, DataError::kTopP),
                          read(min_p, 1, DataError::kMinP)};
    if (filters.temperature == 0 || filters.top_p == 0) return {1, 1, 1, 0};  // Greedy.
    return filters;
  }

  TORCHEXT_INLINE RandomStream make_stream(const RowCoordinates& row) const {
    RandomStream random = make_request_stream(row);
    if (draft.is_enabled()) random.key = Draft::derive_key(random.key, row);
    return random;
  }

  TORCHEXT_INLINE RandomStream make_request_stream(const RowCoordinates& row) const {
    if (seed.load_integer(seed.get_offset(row)) < 0) return make_generator_stream(row);
    const int64_t offset = seed_offset.load_integer(seed_offset.get_offset(row));
    if (offset < 0) report_error(DataError::kOffset, row, double(offset));
    return {seed.load_bits(seed.get_offset(row)), has_batch_seed ? get_stream_index(row) : 0,
            seed_offset.load_bits(seed_offset.get_offset(row))};
  }

  // row_max is NaN if any logit is. Only sampling from such a row is an error: filtered_softmax,
  // which has no samples, gets Threshold::make_empty() and turns the row into NaN.
  template <class ComputeType>
  TORCHEXT_INLINE bool check_distribution(const RowCoordinates& row, ComputeType row_max) const {
    if (abs(row_max) < infinity<ComputeType>()) return true;
    if (sample_count > 0 && !allows_invalid_rows) report_error(DataError::kLogits, row, row_max);
    return false;
  }

  template <class ComputeType>
  TORCHEXT_INLINE void store_threshold(const RowCoordinates& row,
                                       Threshold<ComputeType> found) const {
    if (!threshold.is_present()) return;
    threshold.store_float(threshold.get_offset(row), found.value);
    tie_end_index.store_index(tie_end_index.get_offset(row), found.tie_end_index);
  }

  TORCHEXT_INLINE void store_support(const RowCoordinates& row, int64_t rank,
                                     int64_t class_index) const {
    *support.get_pointer<int64_t>(support.get_offset(row, rank)) = class_index;
  }

  template <class ComputeType>
  void store_invalid_row(const RowCoordinates& row) const {
    for (int64_t i = 0; i < sample_count; ++i) store_sample(row, i, invalid_index);
    for (int64_t rank = 0; rank < support_size; ++rank) store_support(row, rank, -1);
    store_threshold(row, Threshold<ComputeType>::make_empty());
  }

  TORCHEXT_INLINE int64_t load_draft_sample(const RowCoordinates& row) const {
    return *samples.get_pointer<int64_t>(samples.get_offset(row));
  }

  // Finds the request's first rejection, after which `samples` need not be set, and writes -1
  // there. Apart from draft tokens, only the data of the positions up to that one can be an error.
  TORCHEXT_INLINE void truncate_at_rejection(const RowCoordinates& request) const {
    int64_t accepted_count = 0;
    for (int64_t position = 0; position <= draft.length; ++position) {
      const RowCoordinates row = Draft::get_row(request, position);
      const int64_t class_index = draft.load_class_index(row);
      if (class_index >= class_count)
        report_error(DataError::kDraftToken, row, double(class_index));
      if (position > accepted_count) {
        store_sample(row, 0, -1);
        continue;
      }
      const int64_t token = load_draft_sample(row);
      if (token == invalid_index) {
        if (!allows_invalid_rows) report_error(DataError::kLogits, row, quiet_nan<double>());
        store_sample(row, 0, draft.invalid_token);
        continue;
      }
      const double prob = draft.load_token(row, class_count).prob;
      if (!(prob >= 0 && prob <= 1)) report_error(DataError::kDraftProb, row, prob);
      accepted_count += token == class_index;
    }
    draft.accepted_count.store_index(draft.accepted_count.get_offset(request), accepted_count);
  }
};

}  // namespace torchext

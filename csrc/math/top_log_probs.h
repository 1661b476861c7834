// The k largest log-probabilities of each row.
//
// The pass that sums the exponentials also saves the maxima of small sets of classes. The k-th
// largest of those is a lower bound of the k-th largest logit, so only about k sets are read again.
#pragma once

#include "math/common/candidate.h"
#include "math/common/online_softmax.h"
#include "math/common/softcap.h"

namespace torchext {

struct TopLogProbParams : RowParams {
  int64_t k = 0;
  Softcap softcap;
  PerRowRef log_prob;  // k for each row, as is `index`.
  TensorRef index;
  PerRowRef row_max, tail_sum;  // The statistics that LogProbBackward reads.

  template <class ComputeType>
  TORCHEXT_INLINE void store_statistics(const RowCoordinates& row,
                                        LogSoftmaxStatistics<ComputeType> statistics) const {
    *row_max.get_pointer<ComputeType>(row_max.get_offset(row)) = statistics.row_max;
    *tail_sum.get_pointer<ComputeType>(tail_sum.get_offset(row)) = statistics.tail_sum;
  }

  // Stores results first_rank, first_rank + step, ... from the sorted `candidates`. A row whose
  // softmax is NaN has no order, and gets the first k classes without reading them.
  template <class ComputeType>
  TORCHEXT_INLINE void store_results(const RowCoordinates& row,
                                     LogSoftmaxStatistics<ComputeType> statistics,
                                     ComputeType inverse_temperature,
                                     const Candidate<ComputeType>* candidates, int first_rank,
                                     int step) const {
    const ComputeType log_sum_exp_shifted = statistics.compute_log_sum_exp();
    for (int64_t rank = first_rank; rank < k; rank += step) {
      const auto candidate =
          statistics.get_sum_exp() > 0 ? candidates[rank] : Candidate<ComputeType>{0, rank};
      *log_prob.get_pointer<ComputeType>(log_prob.get_offset(row, rank)) =
          fma(candidate.value - statistics.row_max, inverse_temperature, -log_sum_exp_shifted);
      *index.get_pointer<int64_t>(index.get_offset(row, rank)) = candidate.index;
    }
  }
};

}  // namespace torchext

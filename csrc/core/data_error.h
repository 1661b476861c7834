// Invalid values in a tensor, which only a kernel can detect.
#pragma once

#include <torch/headeronly/macros/Macros.h>  // Declares __assert_fail even under NDEBUG.

#include <cassert>

#include "core/scalar_math.h"

namespace torchext {

// Up to kPromptLength, these are an IndexError.
enum class DataError : uint8_t {
  kLabel,
  kLength,
  kDraftToken,
  kBiasIndex,
  kSupport,
  kPromptLength,
  kRepetitionPenalty,
  kPresencePenalty,
  kFrequencyPenalty,
  kTemperature,
  kSamplingTemperature,
  kTopP,
  kMinP,
  kOffset,
  kDraftProb,
  kWeight,
  kWeightSum,
  kTooFewWeights,
  kLogits,
};

constexpr const char* get_error_message(DataError error) {
  switch (error) {
    case DataError::kLabel:
      return "a class index must be ignore_index or an integer in [0, class_count)";
    case DataError::kLength:
      return "lengths must be in [0, class_count]";
    case DataError::kBiasIndex:
      return "bias_index must be below class_count";
    case DataError::kSupport:
      return "support must be below class_count";
    case DataError::kPromptLength:
      return "prompt_lengths must be in [0, token_ids.shape[-1]]";
    case DataError::kRepetitionPenalty:
      return "repetition_penalty must be positive and finite in every row";
    case DataError::kPresencePenalty:
      return "presence_penalty must be finite in every row";
    case DataError::kFrequencyPenalty:
      return "frequency_penalty must be finite in every row";
    case DataError::kTemperature:
      return "temperature must be positive and finite in every row";
    case DataError::kSamplingTemperature:
      return "temperature must be non-negative and finite in every row";
    case DataError::kTopP:
      return "top_p must be from 0 to 1 in every row";
    case DataError::kMinP:
      return "min_p must be from 0 to 1 in every row";
    case DataError::kOffset:
      return "offset must be non-negative in every row";
    case DataError::kDraftToken:
      return "draft_tokens must be below class_count";
    case DataError::kDraftProb:
      return "draft_probs must be from 0 to 1";
    case DataError::kWeight:
      return "weights must be finite and at least 0";
    case DataError::kWeightSum:
      return "the sum of the weights must be finite and above 0";
    case DataError::kTooFewWeights:
      return "sampling without replacement needs at least num_samples positive weights";
    case DataError::kLogits:
      return "logits must contain a finite value, and neither NaN nor +inf";
  }
  return "";
}

// Where the threads of a CPU kernel record errors.
class DataErrorLog;

void record_error(DataErrorLog* log, DataError error, int64_t row_index, double value);

#ifdef __CUDA_ARCH__
// Stops the kernel with a device-side assertion that has the message.
__device__ __noinline__ inline void fail_assertion(DataError error) {
  __assert_fail(get_error_message(error), __FILE__, __LINE__, "torchext");
}
#endif

}  // namespace torchext

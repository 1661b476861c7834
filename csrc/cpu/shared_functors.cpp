// The functors that several operators launch, so that no operator links against another.
#include "math/cross_entropy.h"
#include "math/log_prob.h"

#include "cpu/row/row_kernel.h"

TORCHEXT_INSTANTIATE_ROW_OP(LossReduction);         // Every loss, and verify_draft_tokens.
TORCHEXT_INSTANTIATE_ROW_OP(LogProb);               // log_prob, and bind_mean_logit.
TORCHEXT_INSTANTIATE_ROW_OP(CrossEntropyBackward);  // cross_entropy and distributed.
TORCHEXT_INSTANTIATE_ROW_OP(LogProbBackward);       // log_prob and distributed.

namespace torchext {

using GradInput = decltype(LogProbBackward::grad_input);
static_assert(IsRowAccessor<RowBatch<float>::Accessor<WideVec<float>>>);
static_assert(IsRowTile<OuterVectorized<LogProbBackward, float>::Tile<true>, GradInput>);
static_assert(IsRowTile<InnerVectorized<LogProbBackward, float, false>::Tile, GradInput>);

}  // namespace torchext

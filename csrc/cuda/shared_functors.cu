// The functors that several operators launch, so that no operator links against another.
#include "math/cross_entropy.h"
#include "math/log_prob.h"

#include "cuda/row/row_kernel.h"

TORCHEXT_INSTANTIATE_ROW_OP(LossReduction);         // Every loss, and verify_draft_tokens.
TORCHEXT_INSTANTIATE_ROW_OP(LogProb);               // log_prob, and bind_mean_logit.
TORCHEXT_INSTANTIATE_ROW_OP(CrossEntropyBackward);  // cross_entropy and distributed.
TORCHEXT_INSTANTIATE_ROW_OP(LogProbBackward);       // log_prob and distributed.

namespace torchext {

static_assert(IsRowAccessor<RowAccessor<float>>);
static_assert(IsRowTile<Tile<LogProbBackward, float, StridedAccess<float, int, 4, 2>, true>,
                        decltype(LogProbBackward::grad_input)>);

}  // namespace torchext

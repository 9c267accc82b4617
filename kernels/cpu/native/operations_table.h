// The operations, compiled once inside each instruction set's namespace. That namespace provides
// Floats, kLanes, kAccumulators (the registers free for sums), fma and load(const Float16*).

#include "simd.h"

#include "activation.h"
#include "linear.h"
#include "norm.h"

#include "attention.h"
#include "embedding.h"
#include "experts.h"
#include "previous.h"
#include "rope.h"
#include "sampling.h"

const Operations operations = {
    embed,          norm,   linear,   route,  expert_linear, add_experts, pair_with_previous,
    rope_and_cache, attend, penalise, sample, log_sum_exp,
};

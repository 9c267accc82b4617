// The operations, compiled once inside each instruction set's namespace. That namespace provides
// Floats, Integers, kLanes, kAccumulators (the registers free for sums), fma, load for Float16 and
// int8_t, and add_pair_products, which adds to each lane the products of its two 16-bit halves.

#include "simd.h"

#include "activation.h"
#include "linear.h"
#include "norm.h"
#include "quantised_linear.h"

#include "attention.h"
#include "embedding.h"
#include "experts.h"
#include "previous.h"
#include "rope.h"
#include "sampling.h"

const Operations operations = {
    embed, norm, linear, route, expert_linear<Panels, linear>, add_experts, pair_with_previous,
    rope_and_cache, attend, penalise, sample, log_sum_exp,
    quantised_embed, quantised_linear, expert_linear<QuantisedPanels, quantised_linear>,
};

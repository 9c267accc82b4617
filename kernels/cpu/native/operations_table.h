// The operations, compiled once inside each instruction set's namespace. That namespace provides:
// - Floats, Integers and Bytes, a register each; kLanes; and kAccumulators, the registers free for sums;
// - fma, add_product, and load for Float16 and int8_t;
// - add_pair_products, which adds to each lane the products of its two 16-bit halves;
// - first_byte_sums, add_byte_products and scaled_byte_sums, which begin, continue and end dot products of bytes;
// - load_quarters, which fills a register with runs of four floats that lie apart;
// - pick and join_bytes, which look up and interleave bytes within each sixteen;
// - if it multiplies bfloat16, load_twins and add_product_from.

#include "simd.h"

#include "activation.h"
#include "readers.h"
#include "tiles.h"

#include "staged_matmul.h"
#include "streamed_matmul.h"
#include "strip_matmul.h"

#include "linear.h"
#include "norm.h"

#include "quantised_codes.h"
#include "rotated_groups.h"
#include "rotated_weights.h"

#include "rotated_linear.h"

#include "quantised_linear.h"

#include "cache_matmuls.h"
#include "token_runs.h"

#include "attention.h"
#include "embedding.h"
#include "experts.h"
#include "latent_attention.h"
#include "linear_attention.h"
#include "lora.h"
#include "peaks.h"
#include "previous.h"
#include "rope.h"
#include "router.h"
#include "sampling.h"

const Operations operations = {
    embed, norm, apply_gate, softcap, linear, add_lora, route, expert_linear<Panels, linear>, sum_experts,
    pair_with_previous, rope_and_cache, attend, rope_and_cache_latent, attend_latent, causal_conv, linear_attention,
    apply_bitmask, penalise, sample, cut_off, log_sum_exp,
    quantised_embed, quantised_linear, expert_linear<QuantisedPanels, quantised_linear>, round_weights,
    multiply_at_peak, read_at_peak,
};

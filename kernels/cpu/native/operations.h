// What the Python module and the instruction sets agree on: memory layouts and the operations.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "compact.h"
#include "thread_pool.h"

namespace lockstep {

constexpr int kPanelColumns = 32;
constexpr int kHalfPanel = kPanelColumns / 2;
constexpr int kBlockTokens = 16;
constexpr int kConvTaps = 4;

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };
struct Float8 { uint8_t bits; };  // E4M3
enum class Element { float32, bfloat16, float16 };

template <class T>
struct Rows {
  T* data;
  int64_t count, width, stride;
  const int32_t* selection = nullptr;  // if set, which of the stored rows these are

  T* operator[](int64_t row) const { return data + (selection ? selection[row] : row) * stride; }

  Rows part(int64_t first, int64_t rows) const {
    return selection ? Rows{data, rows, width, stride, selection + first} : Rows{data + first * stride, rows, width, stride};
  }
};

// How a matmul takes its inputs. Both kinds of rounding give the same bits.
enum class Inputs {
  whole,
  rounded,  // to bfloat16
  paired,   // rounded, and two at a time, by the processor's bfloat16 instruction
};

// That instruction takes subnormal numbers for zero. With no factor below this, no sum is one.
constexpr BFloat16 kLeastFactor = {(127 - 50) << 7};  // 2^-50
constexpr BFloat16 zero_if_tiny(BFloat16 value) { return (value.bits & 0x7fff) < kLeastFactor.bits ? BFloat16{} : value; }

// A weight matrix as [panels][depth][32]: the 32 weights that one input feeds lie together.
// For paired inputs it is [panels][depth / 2][32][2], the earlier input's weight in the high half.
struct Panels {
  void* data;
  Element element;
  int64_t count, depth;
  Inputs inputs = Inputs::whole;
  const Patch* patches = nullptr;  // if set, each panel is kept in its compact form

  void* panel(int64_t index) const {
    const int64_t plain_bytes = depth * kPanelColumns * (element == Element::float32 ? 4 : 2);
    return static_cast<char*>(data) + index * (patches ? compact_panel_bytes(depth / CompactBlock::kPlainLines) : plain_bytes);
  }

  // Where a plain weight is kept. Unpaired bfloat16 columns j and j + 16 share a 32-bit word, so that a
  // shift and a mask widen a whole cache line.
  int64_t place(int64_t column, int64_t input) const {
    const int64_t start = column / kPanelColumns * depth * kPanelColumns, j = column % kPanelColumns;
    if (inputs == Inputs::paired) return start + (input / 2 * kPanelColumns + j) * 2 + 1 - input % 2;
    return start + input * kPanelColumns + (element == Element::bfloat16 ? j % kHalfPanel * 2 + j / kHalfPanel : j);
  }

  // Some of the panels of one matrix in a stack.
  Panels part(int64_t, int64_t first, int64_t panels) const { return {panel(first), element, panels, depth, inputs, patches}; }
};

// The meaning of codes and scales is set out in kernels/quantised.py.
enum class Encoding { int4, int8, fp8, mxfp4, nvfp4, w8a8, w4a8 };
constexpr uint32_t kZeroMask = 0xfff;
constexpr float kZeroStep = 1.0f / 8;
constexpr int kLargestGroup = 128;  // its sum of 8-bit by 16-bit products fits in 32 bits
constexpr int kRotatedGroup = 32;
constexpr uint8_t kCodeOffset = 128;
// W4A8's code book: Lloyd's algorithm on groups of normal numbers, each with its best scale.
constexpr int8_t kLevels[16] = {-42, -33, -26, -20, -15, -11, -7, -3, 1, 4, 8, 12, 16, 21, 27, 35};

// Codes are [panels][words][32], where a word holds consecutive codes of one column, the first in
// its lowest bits. It has 32 bits, or for fp8, 16. Scales are [panels][scale_lines][32].
struct QuantisedPanels {
  const void* codes;
  const uint32_t* scales;
  const int32_t* order;  // [depth], the input that each code multiplies; null if they are in order
  Encoding encoding;
  int64_t count, depth, groups, group_size;

  bool is_rotated() const { return encoding == Encoding::w8a8 || encoding == Encoding::w4a8; }
  bool has_byte_codes() const { return encoding == Encoding::int8 || encoding == Encoding::fp8 || encoding == Encoding::w8a8; }
  bool has_byte_scales() const { return is_rotated() || encoding == Encoding::mxfp4 || encoding == Encoding::nvfp4; }
  int64_t column_bytes() const { return groups * group_size / (has_byte_codes() ? 1 : 2); }
  int64_t scale_lines() const { return has_byte_scales() ? (groups + 3) / 4 + 1 : groups; }

  QuantisedPanels part(int64_t matrix, int64_t first, int64_t panels) const {
    const int64_t skipped = first * kPanelColumns;
    return {static_cast<const char*>(codes) + skipped * column_bytes(), scales + skipped * scale_lines(),
            order ? order + matrix * depth : nullptr, encoding, panels, depth, groups, group_size};
  }
};

// One layer's cache as [blocks][heads][2][16 * padded_size]. A block holds its keys transposed,
// [padded_size][16], and then its values, [16][padded_size]. In an 8-bit cache, each of those two
// planes ends with a scale for each token. Either part of a latent cache has only a plane of values.
struct Cache {
  void* data;
  std::optional<Element> element;  // none for 8 bits
  bool is_float8;
  int64_t heads, padded_size, plane_size;
  Inputs inputs = Inputs::whole;  // queries, and the weights of values

  template <class T>
  T* plane(int64_t index) const {
    return static_cast<T*>(data) + index * plane_size;
  }
  template <class T>
  T* keys(int64_t block, int64_t head) const {
    return plane<T>((block * heads + head) * 2);
  }
  template <class T>
  T* values(int64_t block, int64_t head) const {
    return keys<T>(block, head) + plane_size;
  }
  template <class Byte>
  float* scales(Byte* plane) const {
    return reinterpret_cast<float*>(plane + kBlockTokens * padded_size);
  }
};

struct LatentCache { Cache latents, rope_keys; };

// Query head h reads KV head (h + group_offset) / group_size.
struct Heads {
  int64_t queries, size, group_size, group_offset, window;
  float scale, softcap;  // a softcap of 0 is none
};

// What each query head adds to its softmax. Either may be null.
struct ScoreBiases { const float *slopes, *sinks; };

// Rows for each position. Either may be absent.
struct Rope {
  Rows<const float> rotations;
  const float* query_scales;
};

// These two are set out in kernels/operands.py.
struct Recurrence {
  int64_t keys, values, key_size, value_size, group_size, group_offset;
  const float *decay_rate, *step_bias, *skip;
};

struct Router {
  bool is_sigmoid, renormalises;
  const float *bias, *scales;
  int64_t groups, chosen_groups;
};

// Token t stands at positions[t] of the sequence in slots[t]. A slot's tokens are consecutive.
struct Batch {
  const int32_t* slots;
  const int32_t* positions;
  Rows<const int32_t> block_tables;
  const int32_t *state_sources, *state_targets;
  const int32_t *last_keys, *rotation_rows;  // by default, the positions
};

// Every array but `slots` and `positions` is indexed by slot.
struct Draws {
  const int32_t* slots;
  const int32_t* positions;
  const float *temperature, *top_p, *min_p;
  const int32_t* top_k;
  const int64_t* noise_key;
};

struct Penalties {
  const int32_t* slots;
  const int32_t* positions;
  const float *repetition, *presence, *frequency;
  const int32_t* prompt_length;
  Rows<const int32_t> history;
};

struct Norm {
  const float *gain, *shift;  // no shift means RMSNorm, and no gain no norm
  float epsilon;
  int64_t groups = 1;
};

enum class Activation { none, silu, gelu, gelu_tanh, relu2, sigmoid, swigluoai };
enum class Mode { store, add, gate };

// Memory that the next operation will read, in pieces of one size.
struct Upcoming {
  static constexpr int64_t kPieceBytes = 2048;
  const char* const* pieces = nullptr;
  int64_t count = 0;
};

// What happens to a matmul's sums on their way out.
struct Epilogue {
  Mode mode;
  Activation activation;
  const float *bias, *up_bias;
  Upcoming upcoming = {};  // which a matmul that is bound by arithmetic fetches meanwhile

  int panel_outputs() const { return mode == Mode::gate ? kHalfPanel : kPanelColumns; }

  // For one of a stack of matrices with so many `outputs` each, from its `column` on.
  Epilogue of_expert(int64_t expert, int64_t outputs, int64_t column = 0) const {
    if (!bias) return *this;
    const float* const own = bias + expert * (mode == Mode::gate ? 2 : 1) * outputs + column;
    return {mode, activation, own, own + outputs};
  }
};

// Set out in kernels/operands.py. A part's rank counts in fours, which zeros fill up.
struct LoRA {
  static constexpr int kMostParts = 8, kRanksAtOnce = 4;
  const float *a, *b, *scales;
  const int32_t* ranks;
  int64_t parts, most_rank, edges[kMostParts + 1];
  const int32_t* slots;         // each token's; negative for none
  Rows<const int32_t> choices;  // each token's experts, if the matrix is a stack of them
  int64_t experts;

  int64_t expert_of(int64_t row) const { return choices.data ? choices[row / choices.width][row % choices.width] : 0; }
  int64_t copy_of(int64_t row) const {
    if (expert_of(row) == experts) return -1 - experts;  // another rank has it
    return slots[choices.data ? row / choices.width : row] * experts + expert_of(row);
  }
  int64_t rank(int64_t copy, int64_t part) const { return copy < 0 ? 0 : ranks[copy * parts + part]; }
  bool changes_any(int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t part = 0, copy = copy_of(row); part < parts; ++part) {
        if (rank(copy, part)) return true;
      }
    }
    return false;
  }

  // The factors that these rows will read, or none if they would not stay in the cache.
  void list_pieces(int64_t rows, int64_t depth, std::vector<const char*>& pieces) const {
    constexpr int64_t kMostRows = 64, kMostBytes = 4 << 20;
    const auto list = [&](const float* start, int64_t floats) {
      for (int64_t at = 0; at < 4 * floats; at += Upcoming::kPieceBytes) pieces.push_back(reinterpret_cast<const char*>(start) + at);
    };
    pieces.clear();
    for (int64_t row = 0; row < rows && rows <= kMostRows && !choices.data; ++row) {
      const int64_t copy = slots[row];
      if (std::find(slots, slots + row, copy) != slots + row) continue;
      int64_t highest = 0;
      for (int64_t part = 0; part < parts; ++part) {
        highest = std::max(highest, rank(copy, part));
        if (copy >= 0) list(a + (copy * parts + part) * most_rank * depth, rank(copy, part) * depth);
      }
      if (highest) list(b + copy * most_rank * edges[parts], highest * edges[parts]), list(scales + copy * edges[parts], edges[parts]);
      if (pieces.size() * Upcoming::kPieceBytes > kMostBytes) return pieces.clear();
    }
  }
};

enum class Factors { float32, bfloat16, shorts, bytes };

using Input = Rows<const float>;
using Output = Rows<float>;

// Each instruction set performs the same roundings in the same order, so all return the same bits.
struct Operations {
  void (*embed)(ThreadPool&, const int32_t* tokens, Panels, int64_t first_token,
                int64_t token_count, float scale, Output);
  void (*norm)(ThreadPool&, Output, Input addend, float scale, Norm, Output);
  void (*apply_gate)(ThreadPool&, Output, Input gate, Activation);
  void (*softcap)(ThreadPool&, Output, float cap);
  void (*linear)(ThreadPool&, Input, Panels, Epilogue, Output);
  void (*add_lora)(ThreadPool&, Input, LoRA, Output sums, Epilogue, Output);
  void (*route)(ThreadPool&, Input scores, Router, Rows<int32_t> experts, Output weights);
  void (*expert_linear)(ThreadPool&, Input, Panels, int64_t experts, Rows<const int32_t> choices, Epilogue, Output);
  void (*sum_experts)(ThreadPool&, Input results, Input weights, bool adds, Output);
  void (*pair_with_previous)(ThreadPool&, Input, Batch, Output state, Output);
  void (*rope_and_cache)(ThreadPool&, Output qkv, Rope, Norm, Heads, Batch, Cache);
  void (*attend)(ThreadPool&, Input qkv, Heads, ScoreBiases, Batch, Cache, Output);
  void (*rope_and_cache_latent)(ThreadPool&, Output rope_queries, Output kv, Norm, Input rotations, Batch, LatentCache);
  void (*attend_latent)(ThreadPool&, Input queries, Input rope_queries, Heads, Batch, LatentCache, Output);
  void (*causal_conv)(ThreadPool&, Input, Input taps, const float* bias, Batch, Output state, Output);
  void (*linear_attention)(ThreadPool&, Input qkv, Input gates, Recurrence, Batch, Output state, Output);
  void (*apply_bitmask)(ThreadPool&, Output logits, const int32_t* rows, Rows<const int32_t> masks);
  void (*penalise)(ThreadPool&, Output logits, Penalties);
  void (*sample)(ThreadPool&, Input logits, Draws, int32_t* tokens);
  void (*cut_off)(ThreadPool&, Input logits, Draws, float* floors);
  void (*log_sum_exp)(ThreadPool&, Input logits, float* sums);

  void (*quantised_embed)(ThreadPool&, const int32_t* tokens, QuantisedPanels, int64_t first_token,
                          int64_t token_count, float scale, Output);
  void (*quantised_linear)(ThreadPool&, Input, QuantisedPanels, Epilogue, Output);
  void (*quantised_expert_linear)(ThreadPool&, Input, QuantisedPanels, int64_t experts, Rows<const int32_t> choices,
                                  Epilogue, Output);
  void (*round_weights)(ThreadPool&, Input, Encoding, Rows<uint8_t> codes, Rows<int32_t> scales);

  int64_t (*multiply_at_peak)(ThreadPool&, Factors);
  int64_t (*read_at_peak)(ThreadPool&, Input, int streams);
};

// How a processor multiplies. Packing and matmuls must agree on it.
struct Arithmetic {
  bool rounds_inputs = false;  // wherever they multiply bfloat16
  bool pairs_inputs = false;

  Inputs inputs_for(std::optional<Element> element, int64_t depth) const {
    if (!rounds_inputs || element != Element::bfloat16) return Inputs::whole;
    return pairs_inputs && depth % 2 == 0 ? Inputs::paired : Inputs::rounded;
  }

  Panels applied_to(Panels panels) const {
    panels.inputs = inputs_for(panels.element, panels.depth);
    return panels;
  }
};

namespace avx512_bf16 {
extern const Operations operations;
// Whether this processor's bfloat16 instruction rounds as two multiply-adds do. Exactness rests on it.
bool sums_in_order();
}  // namespace avx512_bf16
namespace avx512_vnni { extern const Operations operations; }
namespace avx512 { extern const Operations operations; }
namespace avx2 { extern const Operations operations; }
namespace neon { extern const Operations operations; }
namespace portable { extern const Operations operations; }

}  // namespace lockstep

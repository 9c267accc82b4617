// Runs every operation on fixed inputs, with one instruction set, and prints a digest of each result.
// It needs no Python, so that it can run under an emulator.

#include <cstdio>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>

#include "operations.h"

using namespace lockstep;

namespace {

const Operations& kernels = INSTRUCTION_SET::operations;
ThreadPool pool(2);
std::mt19937 bits;
std::deque<std::vector<uint32_t>> memory;

// Compilers evaluate arguments in different orders, so what is made depends only on its size.
template <class T, class Make>
T* filled(int64_t count, const Make& make) {
  bits.seed(count);
  T* const values = reinterpret_cast<T*>(memory.emplace_back(count * sizeof(T) / 4 + 16).data());
  for (int64_t i = 0; i < count; ++i) values[i] = make(i);
  return values;
}

float uniform() { return static_cast<int32_t>(bits()) * 0x1p-30f; }
float* floats(int64_t count) { return filled<float>(count, [](int64_t) { return uniform(); }); }
float* same(float value) { return filled<float>(64, [=](int64_t) { return value; }); }
int32_t* counting(int64_t count, int32_t most = INT32_MAX) { return filled<int32_t>(count, [=](int64_t i) { return i % most; }); }
Output matrix(int64_t rows, int64_t width) { return {floats(rows * width), rows, width, width}; }
Input in(Output rows) { return {rows.data, rows.count, rows.width, rows.stride}; }

void show(const char* name, const void* data, int64_t bytes) {
  uint64_t digest = 0;
  for (int64_t i = 0; i < bytes; ++i) digest = (digest ^ static_cast<const uint8_t*>(data)[i]) * 0x100000001b3;
  std::printf("%s %016lx\n", name, digest);
}

void show(const char* name, Output rows) { show(name, rows.data, 4 * rows.count * rows.width); }

constexpr int64_t kDepth = 200, kPanels = 4, kColumns = kPanels * kPanelColumns;

template <class Weights, class Linear, class Experts, class Embed>
void multiply(const char* name, Weights weights, Linear linear, Experts experts, Embed embed) {
  for (int rows : {1, 2, 5, 9, 17, 40}) {
    const Input x = in(matrix(rows, kDepth));
    const Output whole = matrix(rows, kColumns - 3), gated = matrix(rows, kColumns / 2), chosen = matrix(rows, kColumns / 2);
    linear(pool, x, weights, {Mode::add, Activation::none, floats(kColumns)}, whole);
    linear(pool, x, weights, {Mode::gate, Activation::silu}, gated);
    experts(pool, x, weights, 2, {counting(rows, 2), rows, 1, 1}, {Mode::store, Activation::gelu}, chosen);
    show(name, whole), show(name, gated), show(name, chosen);
  }
  const Output table = matrix(kColumns, kDepth);
  embed(pool, counting(kColumns), weights, 0, kColumns, 3, table);
  show(name, table);
}

void plain_matmuls() {
  const auto run = [](const char* name, Panels panels) { multiply(name, panels, kernels.linear, kernels.expert_linear, kernels.embed); };
  run("float32", {floats(kColumns * kDepth), Element::float32, kPanels, kDepth});
  run("float16", {filled<uint16_t>(kColumns * kDepth, [](int64_t) { return bits() & 0xb3ff; }), Element::float16, kPanels, kDepth});
  uint16_t* const halves = filled<uint16_t>(kColumns * kDepth, [](int64_t i) { return (bits() & 0x83ff) | (i % 3001 ? 0x3c00 : 0x3000); });
  run("bfloat16", {halves, Element::bfloat16, kPanels, kDepth});
  run("rounded", {halves, Element::bfloat16, kPanels, kDepth, Inputs::rounded});
  int8_t* const narrow = filled<int8_t>(kPanels * compact_panel_bytes(kDepth / 4), [](int64_t) { return 0; });
  const auto patches = compact(pool, halves, kPanels, kDepth / 4, narrow).value();
  run("compact", {narrow, Element::bfloat16, kPanels, kDepth, Inputs::whole, patches.data()});
}

// Rows of words, as panels.
uint32_t* in_panels(const void* rows, int64_t words) {
  return filled<uint32_t>(kColumns * words, [&](int64_t i) {
    return static_cast<const uint32_t*>(rows)[(i / (32 * words) * 32 + i % 32) * words + i / 32 % words];
  });
}

void quantised_matmuls() {
  for (Encoding encoding : {Encoding::int4, Encoding::int8, Encoding::fp8, Encoding::mxfp4, Encoding::nvfp4, Encoding::w8a8, Encoding::w4a8}) {
    const int64_t size = encoding == Encoding::nvfp4 ? 16 : 32;
    QuantisedPanels panels{{}, {}, nullptr, encoding, kPanels, kDepth, (kDepth + size - 1) / size, size};
    const int64_t bytes = panels.column_bytes(), lines = panels.scale_lines();
    const uint32_t scale = encoding == Encoding::mxfp4 ? 0x3c787878 : 0x3c303030;
    uint8_t* const codes = filled<uint8_t>(kColumns * bytes, [](int64_t) { return bits() & 0xbf; });
    int32_t* const scales = filled<int32_t>(kColumns * lines, [=](int64_t) { return scale | (bits() & 0x070707); });
    if (panels.is_rotated()) {
      kernels.round_weights(pool, in(matrix(kColumns, kDepth)), encoding, {codes, kColumns, bytes, bytes}, {scales, kColumns, lines, lines});
      show("round_weights", codes, kColumns * bytes);
    }
    panels.codes = in_panels(codes, bytes / 4), panels.scales = in_panels(scales, lines);
    multiply("quantised", panels, kernels.quantised_linear, kernels.quantised_expert_linear, kernels.quantised_embed);
  }
}

constexpr int64_t kTokens = 90, kBlocks = 6, kSize = 48;

Batch one_sequence() {
  int32_t *const zeros = counting(kTokens, 1), *const positions = counting(kTokens);
  return {zeros, positions, {counting(kBlocks), 1, kBlocks, kBlocks}, zeros, zeros, positions, positions};
}

Cache cache_of(std::optional<Element> element, bool is_float8, int64_t heads) {
  const int64_t plane = kBlockTokens * (element ? kSize : kSize + 4);
  return {filled<float>(kBlocks * heads * 2 * plane, [](int64_t) { return 0; }), element, is_float8, heads, kSize, plane};
}

void attention() {
  const std::optional<Element> elements[] = {Element::float32, Element::bfloat16, Element::float16, {}, {}};
  for (int kind = 0; kind < 5; ++kind) {
    const Heads heads{6, kSize, 3, 0, kind % 2 ? 70 : INT32_MAX, 0.2f, kind % 2 * 5.0f};
    const Cache cache = cache_of(elements[kind], kind == 4, 2);
    const Output qkv = matrix(kTokens, 10 * kSize), out = matrix(kTokens, 6 * kSize);
    const Input rotations = in(matrix(kTokens, kSize));
    kernels.rope_and_cache(pool, qkv, {rotations, floats(kTokens)}, {floats(2 * kSize), nullptr, 1e-5f, 2}, heads, one_sequence(), cache);
    kernels.attend(pool, in(qkv), heads, {kind % 2 ? same(0.01f) : nullptr, floats(6)}, one_sequence(), cache, out);
    show("attend", out);

    const LatentCache latent{cache_of(elements[kind], kind == 4, 1), cache_of(elements[kind], kind == 4, 1)};
    const Output rope_queries = matrix(kTokens, 6 * kSize);
    kernels.rope_and_cache_latent(pool, rope_queries, matrix(kTokens, 2 * kSize), {floats(kSize), nullptr, 1e-5f}, rotations, one_sequence(), latent);
    kernels.attend_latent(pool, in(matrix(kTokens, 6 * kSize)), in(rope_queries), {6, kSize, 6, 0, INT32_MAX, 0.1f, 0}, one_sequence(), latent, out);
    show("attend_latent", out);
  }
}

void recurrence() {
  const Output x = matrix(kTokens, 4 * kSize), out = matrix(kTokens, 4 * kSize), pairs = matrix(kTokens, 8 * kSize);
  kernels.causal_conv(pool, in(x), in(matrix(kConvTaps, x.width)), floats(x.width), one_sequence(), matrix(1, 3 * x.width), out);
  kernels.pair_with_previous(pool, in(out), one_sequence(), matrix(kBlocks, pairs.width), pairs);
  show("causal_conv", pairs);
  for (int gates : {2, 4}) {
    const Output gate_rows = matrix(kTokens, gates), state = matrix(1, 2 * kSize * kSize), result = matrix(kTokens, 2 * kSize);
    const Recurrence layer{1, 2, kSize, kSize, 2, 0, same(0.5f), floats(2), gates == 2 ? floats(2) : nullptr};
    kernels.linear_attention(pool, in(x), in(gate_rows), layer, one_sequence(), state, result);
    show("linear_attention", result);
  }
}

void row_by_row() {
  const Output x = matrix(9, 1003), sums = matrix(1, 9);
  kernels.norm(pool, x, in(matrix(9, 1003)), 0.5f, Norm{floats(1003), floats(1003), 1e-5f}, x);
  for (int activation = 0; activation < 7; ++activation) {
    const Output gated = matrix(9, 1003);
    kernels.apply_gate(pool, gated, in(x), static_cast<Activation>(activation));
    show("apply_gate", gated);
  }
  kernels.softcap(pool, x, 3);
  kernels.log_sum_exp(pool, in(x), sums.data);
  show("log_sum_exp", sums);

  int32_t *const slots = counting(9), *const tokens = counting(9);
  kernels.penalise(pool, x, {slots, slots, same(1.2f), same(0.3f), same(0.1f), counting(9, 3), {counting(90, 7), 9, 10, 10}});
  kernels.apply_bitmask(pool, x, slots, {filled<int32_t>(64, [](int64_t) { return bits(); }), 2, 32, 32});
  const Draws draws{slots, slots, same(0.8f), same(0.9f), same(0.01f), counting(9, 4), filled<int64_t>(9, [](int64_t) { return bits(); })};
  kernels.sample(pool, in(x), draws, tokens);
  kernels.cut_off(pool, in(x), draws, sums.data);
  show("penalise", x), show("sample", tokens, 36), show("cut_off", sums);

  const Output shares = matrix(9, 3), mixed = matrix(9, 50);
  for (bool is_sigmoid : {false, true}) {
    kernels.route(pool, in(matrix(9, 24)), {is_sigmoid, true, floats(24), nullptr, 4, 2}, {counting(27), 9, 3, 3}, shares);
    kernels.sum_experts(pool, in(matrix(27, 50)), in(shares), true, mixed);
  }
  show("route", mixed);

  const Output adapted = matrix(9, 64);
  const int32_t rank = 8;
  const LoRA lora{floats(rank * kDepth), floats(rank * 64), floats(64), &rank, 1, rank, {0, 64}, counting(9, 1), {nullptr, 9}, 1};
  const Input inputs = in(matrix(9, kDepth));
  kernels.add_lora(pool, inputs, lora, matrix(9, 64), {Mode::add, Activation::none}, adapted);
  show("add_lora", adapted);
}

}  // namespace

int main() { plain_matmuls(), quantised_matmuls(), attention(), recurrence(), row_by_row(); }

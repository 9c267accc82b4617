// A list of operations, checked once as it is written and then run any number of times without Python.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>

#include "exchange.h"
#include "tensors.h"

namespace lockstep {

inline Encoding read_encoding(const std::string& name) {
  static const std::map<std::string, Encoding> encodings{
      {"int4", Encoding::int4},   {"int8", Encoding::int8}, {"fp8", Encoding::fp8},  {"mxfp4", Encoding::mxfp4},
      {"nvfp4", Encoding::nvfp4}, {"w8a8", Encoding::w8a8}, {"w4a8", Encoding::w4a8}};
  return encodings.at(name);
}

// Shapes and types are checked here. Slots, positions and block numbers are trusted: the scheduler
// makes them, never a user.
class Program {
  using Object = pybind11::object;

 public:
  Program(const Operations& operations, Arithmetic arithmetic, ThreadPool& pool)
      : operations_(operations), arithmetic_(arithmetic), pool_(pool) {}

  void run() const {
    for (const auto& step : steps_) step();
  }

  void embed(Object tokens, Object table, int64_t first_token, float scale, Object out) {
    const Output target = hold(out).rows<float>();
    const auto token_count = table.attr("outputs").cast<int64_t>();
    with_panels(table, 1, operations_.embed, operations_.quantised_embed, [&](auto operation, auto panels) {
      require(target.width == panels.depth && token_count <= panels.count * kPanelColumns, "embed: shapes differ");
      add(operation, hold(tokens).vector<const int32_t>(target.count), panels, first_token, token_count, scale, target);
    });
  }

  void norm(Object in, Object weights, Object out, Object addend, float scale) {
    const Output source = hold(in).rows<float>(), target = hold(out).rows<float>();
    const Input extra = addend.is_none() ? Input{} : hold(addend).rows<const float>();
    const auto fits = [&](auto rows) { return rows.count == source.count && rows.width == source.width; };
    require(fits(target) && (addend.is_none() || fits(extra)), "norm: shapes differ");
    add(operations_.norm, source, extra, scale, weights.is_none() ? Norm{} : read_norm(weights, source.width), target);
  }

  void apply_gate(Object in, Object gate, const std::string& activation) {
    const Output rows = hold(in).rows<float>();
    const Input gates = hold(gate).rows<const float>();
    require(gates.count == rows.count && (gates.width == 1 || gates.width == rows.width), "apply_gate: shapes differ");
    add(operations_.apply_gate, rows, gates, read_activation(activation));
  }

  void softcap(Object in, float cap) { add(operations_.softcap, hold(in).rows<float>(), cap); }

  void linear(Object in, Object weights, const std::string& mode, const std::string& activation, Object out,
              Object adapters) {
    const Input source = hold(in).rows<const float>();
    const Output target = hold(out).rows<float>();
    const Epilogue epilogue = read_epilogue(mode, activation, weights, 1, target.width);
    with_panels(weights, 1, operations_.linear, operations_.quantised_linear, [&](auto operation, auto panels) {
      require(source.count == target.count && source.width == panels.depth &&
                  panels_for(target.width, epilogue) == panels.count,
              "linear: shapes differ");
      add_matmul(read_lora(weights, adapters, source.width, {nullptr, source.count}, 1), source, epilogue, target,
                 [=, &pool = pool_](Epilogue last, Output sums) { operation(pool, source, panels, last, sums); });
    });
  }

  void route(Object scores, Object router, Object experts, Object weights) {
    const Input source = hold(scores).rows<const float>();
    const auto chosen = hold(experts).rows<int32_t>();
    const Output shares = hold(weights).rows<float>();
    require(chosen.count == source.count && shares.count == source.count && shares.width == chosen.width &&
                chosen.width <= source.width,
            "route: shapes differ");
    const Router rule{router.attr("is_sigmoid").cast<bool>(), router.attr("renormalises").cast<bool>(),
                      optional(router.attr("bias"), source.width), optional(router.attr("scales"), source.width),
                      integer(router, "groups"), integer(router, "chosen_groups")};
    require(rule.groups == 1 || (rule.chosen_groups <= rule.groups && 2 * rule.groups <= source.width), "route: bad groups");
    add(operations_.route, source, rule, chosen, shares);
  }

  void keep_experts(Object experts, int32_t first, int32_t count) {
    steps_.push_back([=, chosen = hold(experts).rows<int32_t>()] {
      for (int64_t token = 0; token < chosen.count; ++token) {
        std::transform(chosen[token], chosen[token] + chosen.width, chosen[token],
                       [&](int32_t expert) { return expert < first ? count : std::min(expert - first, count); });
      }
    });
  }

  void expert_linear(Object in, Object weights, int64_t count, Object experts, const std::string& mode,
                     const std::string& activation, Object out, Object adapters) {
    const Input source = hold(in).rows<const float>();
    const auto chosen = hold(experts).rows<const int32_t>();
    const Output target = hold(out).rows<float>();
    const Epilogue epilogue = read_epilogue(mode, activation, weights, count, target.width);
    const auto add_product = [&](auto operation, auto panels) {
      require(target.count == chosen.count * chosen.width &&
                  (source.count == chosen.count || source.count == target.count) && source.width == panels.depth &&
                  count * panels_for(target.width, epilogue) == panels.count,
              "expert_linear: shapes differ");
      add_matmul(read_lora(weights, adapters, source.width, chosen, count), source, epilogue, target,
                 [=, &pool = pool_](Epilogue last, Output sums) { operation(pool, source, panels, count, chosen, last, sums); });
    };
    with_panels(weights, count, operations_.expert_linear, operations_.quantised_expert_linear, add_product);
  }

  void sum_experts(Object results, Object weights, bool adds, Object out) {
    const Input source = hold(results).rows<const float>(), shares = hold(weights).rows<const float>();
    const Output target = hold(out).rows<float>();
    require(shares.count == target.count && source.count == shares.count * shares.width && source.width == target.width,
            "sum_experts: shapes differ");
    add(operations_.sum_experts, source, shares, adds, target);
  }

  void pair_with_previous(Object in, Object batch, Object state, Object out) {
    const Input source = hold(in).rows<const float>();
    const Output kept = hold(state).rows<float>(), target = hold(out).rows<float>();
    require(target.count == source.count && target.width == 2 * source.width && kept.width == target.width,
            "pair_with_previous: shapes differ");
    add(operations_.pair_with_previous, source, read_batch(batch, source.count), kept, target);
  }

  void rope_and_cache(Object qkv, Object rotations, Object heads, Object batch, Object cache, Object norm, Object query_scales) {
    const Output rows = hold(qkv).rows<float>();
    const Rope rope{rotations.is_none() ? Input{} : hold(rotations).rows<const float>(), optional(query_scales, 0)};
    Cache layer = hold(cache).cache();
    if (integer(heads, "key_values") == 0) layer.heads = 0;
    const Heads layout = read_heads(heads, layer);
    require((rotations.is_none() || rope.rotations.width == layout.size) && rows.width == (layout.queries + 2 * layer.heads) * layout.size,
            "rope_and_cache: shapes differ");
    Norm gains = norm.is_none() ? Norm{} : read_norm(norm, layout.size);
    if (gains.gain) gains.groups = Tensor(norm.attr("gain")).length() / layout.size;
    add(operations_.rope_and_cache, rows, rope, gains, layout, read_batch(batch, rows.count), layer);
  }

  void attend(Object qkv, Object heads, Object batch, Object cache, Object out, Object slopes, Object sinks) {
    const Input rows = hold(qkv).rows<const float>();
    const Output target = hold(out).rows<float>();
    Cache layer = hold(cache).cache();
    const Heads layout = read_heads(heads, layer);
    layer.inputs = arithmetic_.inputs_for(layer.element, layout.size);
    require(target.count == rows.count && target.width == layout.queries * layout.size && rows.width >= target.width,
            "attend: shapes differ");
    const ScoreBiases biases{optional(slopes, layout.queries), optional(sinks, layout.queries)};
    add(operations_.attend, rows, layout, biases, read_batch(batch, rows.count), layer, target);
  }

  void rope_and_cache_latent(Object rope_queries, Object kv, Object norm, Object rotations, Object batch, Object cache) {
    const Output queries = hold(rope_queries).rows<float>(), rows = hold(kv).rows<float>();
    const Input table = hold(rotations).rows<const float>();
    const int64_t size = rows.width - table.width;
    require(queries.count == rows.count && queries.width % table.width == 0, "rope_and_cache_latent: shapes differ");
    add(operations_.rope_and_cache_latent, queries, rows, read_norm(norm, size), table, read_batch(batch, rows.count),
        read_latent_cache(cache, size, table.width));
  }

  void attend_latent(Object queries, Object rope_queries, Object heads, Object batch, Object cache, Object out) {
    const Input rows = hold(queries).rows<const float>(), rope_rows = hold(rope_queries).rows<const float>();
    const Output target = hold(out).rows<float>();
    const LatentCache layer = read_latent_cache(cache, integer(heads, "size"), rope_rows.width / std::max<int64_t>(1, integer(heads, "queries")));
    const Heads layout = read_heads(heads, layer.latents);
    require(rope_rows.count == rows.count && target.count == rows.count && rows.width == layout.queries * layout.size &&
                target.width == rows.width,
            "attend_latent: shapes differ");
    add(operations_.attend_latent, rows, rope_rows, layout, read_batch(batch, rows.count), layer, target);
  }

  void causal_conv(Object in, Object taps, Object bias, Object batch, Object state, Object out) {
    const Input source = hold(in).rows<const float>(), weights = hold(taps).rows<const float>();
    const Output kept = hold(state).rows<float>(), target = hold(out).rows<float>();
    require(weights.count == kConvTaps && weights.width == source.width && kept.width == (kConvTaps - 1) * source.width &&
                target.count == source.count && target.width == source.width,
            "causal_conv: shapes differ");
    add(operations_.causal_conv, source, weights, hold(bias).vector<const float>(source.width),
        read_batch(batch, source.count, true), kept, target);
  }

  void linear_attention(Object qkv, Object gates, Object recurrence, Object batch, Object state, Object out) {
    const Input rows = hold(qkv).rows<const float>(), gate_rows = hold(gates).rows<const float>();
    const Output kept = hold(state).rows<float>(), target = hold(out).rows<float>();
    const Object heads = recurrence.attr("heads");
    const int64_t count = integer(heads, "values");
    const auto constant = [&](const char* name) { return optional(recurrence.attr(name), count); };
    const Recurrence layer{integer(heads, "keys"), count, integer(heads, "key_size"), integer(heads, "value_size"),
                           integer(heads, "group_size"), integer(heads, "group_offset"),
                           constant("decay_rate"), constant("step_bias"), constant("skip")};
    require(rows.width == integer(heads, "qkv_width") && kept.width == integer(heads, "state_width") &&
                gate_rows.count == rows.count && gate_rows.width == (layer.skip ? 1 : 2) * count &&
                target.count == rows.count && target.width == count * layer.value_size,
            "linear_attention: shapes differ");
    add(operations_.linear_attention, rows, gate_rows, layer, read_batch(batch, rows.count, true), kept, target);
  }

  void apply_bitmask(Object logits, Object rows, Object masks) {
    const Output target = hold(logits).rows<float>();
    const auto words = hold(masks).rows<const int32_t>();
    require(32 * words.width >= target.width, "apply_bitmask: the masks are too short");
    add(operations_.apply_bitmask, target, hold(rows).vector<const int32_t>(words.count), words);
  }

  void penalise(Object logits, Object slots, Object positions, Object table) {
    const Output rows = hold(logits).rows<float>();
    add(operations_.penalise, rows,
        Penalties{hold(slots).vector<const int32_t>(rows.count), hold(positions).vector<const int32_t>(rows.count),
                  column<float>(table, "repetition_penalty"), column<float>(table, "presence_penalty"),
                  column<float>(table, "frequency_penalty"), column<int32_t>(table, "prompt_length"),
                  hold(table.attr("history")).rows<const int32_t>()});
  }

  void sample(Object logits, Object slots, Object positions, Object table, Object out) {
    const Input rows = hold(logits).rows<const float>();
    add(operations_.sample, rows, read_draws(slots, positions, table, rows.count), hold(out).vector<int32_t>(rows.count));
  }

  void cut_off(Object logits, Object slots, Object table, Object out) {
    const Input rows = hold(logits).rows<const float>();
    add(operations_.cut_off, rows, read_draws(slots, pybind11::none(), table, rows.count), hold(out).vector<float>(rows.count));
  }

  void log_sum_exp(Object logits, Object out) {
    const Input rows = hold(logits).rows<const float>();
    add(operations_.log_sum_exp, rows, hold(out).vector<float>(rows.count));
  }

  void all_gather(Object exchange, Object buffer, std::vector<int64_t> edges, bool receives) {
    Exchange& ranks = held_.emplace_back(exchange).cast<Exchange&>();
    const Output rows = hold(buffer).rows<float>();
    require(static_cast<int>(edges.size()) == ranks.size() + 1 && edges.front() == 0 &&
                edges.back() == rows.width && std::is_sorted(edges.begin(), edges.end()),
            "all_gather: the edges do not divide the columns among the ranks");
    steps_.push_back([&ranks, rows, edges, receives] { ranks.all_gather(rows, edges, receives); });
  }

  void all_reduce(Object exchange, Object buffer) {
    Exchange& ranks = held_.emplace_back(exchange).cast<Exchange&>();
    steps_.push_back([&ranks, rows = hold(buffer).rows<float>()] { ranks.add(rows); });
  }

 private:
  template <class Operation, class... Arguments>
  void add(Operation operation, Arguments... arguments) {
    steps_.push_back([=, &pool = pool_] { operation(pool, arguments...); });
  }

  // If some row's adapter changes this matrix, its sums are set aside unfinished, in whole panels.
  template <class Matmul>
  void add_matmul(std::optional<LoRA> lora, Input source, Epilogue epilogue, Output target, Matmul matmul) {
    const int64_t width = panels_for(target.width, epilogue) * kPanelColumns;
    require(!lora || lora->edges[lora->parts] == target.width * (epilogue.mode == Mode::gate ? 2 : 1), "lora: outputs differ");
    steps_.push_back([=, add_lora = operations_.add_lora, &pool = pool_] {
      if (!lora || !lora->changes_any(target.count)) return matmul(epilogue, target);
      static thread_local std::vector<float> room;
      room.resize(std::max<size_t>(room.size(), target.count * width));
      const Output sums{room.data(), target.count, width, width};
      static thread_local std::vector<const char*> pieces;
      lora->list_pieces(target.count, source.width, pieces);
      matmul({Mode::store, Activation::none, nullptr, nullptr, {pieces.data(), static_cast<int64_t>(pieces.size())}}, sums);
      add_lora(pool, source, *lora, sums, epilogue, target);
    });
  }

  // The loader allocates the slots and writes their ranks, so both are trusted.
  std::optional<LoRA> read_lora(const Object& weights, const Object& adapters, int64_t depth, Rows<const int32_t> choices,
                                int64_t experts) {
    const Object slots = weights.attr("lora");
    if (slots.is_none() || adapters.is_none()) return std::nullopt;
    const auto flat = [&](const char* name) { return hold(slots.attr(name).attr("view")(-1)); };
    const auto shape = slots.attr("a").attr("shape").cast<std::vector<int64_t>>();
    const auto edges = slots.attr("edges").cast<std::vector<int64_t>>();
    require(shape[1] <= LoRA::kMostParts && shape[2] % LoRA::kRanksAtOnce == 0 && shape[3] == depth, "lora: shapes differ");
    LoRA lora{flat("a").vector<const float>(0), flat("b").vector<const float>(0), flat("scales").vector<const float>(0),
              flat("ranks").vector<const int32_t>(0), shape[1], shape[2], {},
              hold(adapters).vector<const int32_t>(choices.count), choices, experts};
    std::copy_n(edges.begin(), lora.parts + 1, lora.edges);
    return lora;
  }

  Draws read_draws(const Object& slots, const Object& positions, const Object& table, int64_t rows) {
    return {hold(slots).vector<const int32_t>(rows), positions.is_none() ? nullptr : hold(positions).vector<const int32_t>(rows),
            column<float>(table, "temperature"), column<float>(table, "top_p"), column<float>(table, "min_p"),
            column<int32_t>(table, "top_k"), column<int64_t>(table, "noise_key")};
  }

  // Calls `body` with the panels of one or several `matrices`, and the operation for their kind.
  template <class Plain, class Quantised, class Body>
  void with_panels(const Object& weights, int64_t matrices, Plain plain, Quantised quantised, const Body& body) {
    if (!weights.attr("scaling").is_none()) return body(quantised, read_quantised(weights, matrices));
    const Tensor data = hold(weights.attr("data"));
    const Object patches = weights.attr("patches");
    body(plain, arithmetic_.applied_to(patches.is_none() ? data.panels() : data.compact_panels(hold(patches))));
  }

  // The program owns a reference to every tensor that it reads or writes.
  Tensor hold(Object tensor) { return Tensor(held_.emplace_back(std::move(tensor))); }

  template <class T>
  const T* column(const Object& table, const char* name) {
    return hold(table.attr(name)).vector<const T>(0);
  }

  const float* optional(const Object& vector, int64_t length) {
    return vector.is_none() ? nullptr : hold(vector).vector<const float>(length);
  }

  // The loader makes each matrix's order by sorting, so it is trusted to be a permutation.
  QuantisedPanels read_quantised(const Object& weights, int64_t matrices) {
    const Object scaling = weights.attr("scaling"), scheme = scaling.attr("scheme"), order = scaling.attr("order");
    QuantisedPanels panels{};
    panels.encoding = read_encoding(scheme.attr("encoding").cast<std::string>());
    panels.depth = scaling.attr("inputs").cast<int64_t>();
    const int64_t size = panels.group_size = scheme.attr("group_size").cast<int64_t>();
    require(panels.encoding == Encoding::nvfp4 ? size == 16 : size > 0 && size <= kLargestGroup && size % 32 == 0, "unsupported group size");
    require(!panels.is_rotated() || (size == kRotatedGroup && order.is_none()), "unsupported rotated groups");
    panels.groups = (panels.depth + size - 1) / size;
    if (!order.is_none()) panels.order = hold(order).vector<const int32_t>(matrices * panels.depth);

    const auto scales = hold(scaling.attr("scales")).panels_of<uint32_t>(panels.scale_lines());
    panels.scales = scales.data, panels.count = scales.count;
    const auto take_codes = [&](auto word) {
      const auto codes = hold(weights.attr("data")).panels_of<decltype(word)>(panels.column_bytes() / sizeof word);
      require(codes.count == panels.count, "the codes and the scales disagree");
      panels.codes = codes.data;
    };
    panels.encoding == Encoding::fp8 ? take_codes(uint16_t{}) : take_codes(uint32_t{});
    return panels;
  }

  Norm read_norm(const Object& norm, int64_t width) {
    return {hold(norm.attr("gain")).vector<const float>(width), optional(norm.attr("shift"), width),
            norm.attr("epsilon").cast<float>(), integer(norm, "groups")};
  }

  static int64_t integer(const Object& owner, const char* name) { return owner.attr(name).cast<int64_t>(); }

  static Activation read_activation(const std::string& name) {
    static const std::map<std::string, Activation> activations{
        {"none", Activation::none},   {"silu", Activation::silu},       {"gelu", Activation::gelu},
        {"relu2", Activation::relu2}, {"sigmoid", Activation::sigmoid}, {"gelu_tanh", Activation::gelu_tanh},
        {"swigluoai", Activation::swigluoai}};
    return activations.at(name);
  }

  Epilogue read_epilogue(const std::string& mode, const std::string& activation, const Object& weights, int64_t matrices,
                         int64_t outputs) {
    static const std::map<std::string, Mode> modes{{"store", Mode::store}, {"add", Mode::add}, {"gate", Mode::gate}};
    const float* bias = optional(weights.attr("bias"), matrices * outputs * (mode == "gate" ? 2 : 1));
    return {modes.at(mode), read_activation(activation), bias, bias ? bias + outputs : nullptr};
  }

  static int64_t panels_for(int64_t outputs, Epilogue epilogue) {
    return (outputs + epilogue.panel_outputs() - 1) / epilogue.panel_outputs();
  }

  Batch read_batch(const Object& batch, int64_t tokens, bool with_state = false) {
    const auto column = [&](const char* name) { return hold(batch.attr(name)).vector<const int32_t>(tokens); };
    return {column("slots"), column("positions"), hold(batch.attr("block_tables")).rows<const int32_t>(),
            with_state ? column("state_sources") : nullptr, with_state ? column("state_targets") : nullptr,
            column(batch.attr("last_keys").is_none() ? "positions" : "last_keys"), column("rotation_rows")};
  }

  static Heads read_heads(const Object& heads, Cache cache) {
    const auto or_else = [&](const char* name, auto absent) {
      return heads.attr(name).is_none() ? absent : heads.attr(name).cast<decltype(absent)>();
    };
    const int64_t size = integer(heads, "size");
    require(integer(heads, "key_values") == cache.heads && size <= cache.padded_size, "the heads and the cache disagree");
    return {integer(heads, "queries"), size, integer(heads, "group_size"), integer(heads, "group_offset"),
            or_else("window", int64_t{INT32_MAX}), or_else("scale", 1.0f / std::sqrt(static_cast<float>(size))),
            or_else("softcap", 0.0f)};
  }

  LatentCache read_latent_cache(const Object& cache, int64_t size, int64_t rope_size) {
    const LatentCache parts{hold(cache.attr("latents")).latent_cache(), hold(cache.attr("rope_keys")).latent_cache()};
    require(size <= parts.latents.padded_size && rope_size <= parts.rope_keys.padded_size, "the latent cache is too narrow");
    return parts;
  }

  const Operations& operations_;
  const Arithmetic arithmetic_;
  ThreadPool& pool_;
  std::vector<std::function<void()>> steps_;
  std::vector<Object> held_;
};

}  // namespace lockstep

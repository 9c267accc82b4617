// A list of operations, checked once as it is written and then run any number of times without Python.
#pragma once

#include <algorithm>
#include <functional>
#include <map>

#include "exchange.h"
#include "tensors.h"

namespace lockstep {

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

  void norm(Object in, Object weights, Object out, Object addend) {
    const Output source = hold(in).rows<float>(), target = hold(out).rows<float>();
    const Input extra = addend.is_none() ? Input{} : hold(addend).rows<const float>();
    const auto fits = [&](auto rows) { return rows.count == source.count && rows.width == source.width; };
    require(fits(target) && (addend.is_none() || fits(extra)), "norm: shapes differ");
    add(operations_.norm, source, extra, read_norm(weights, source.width), target);
  }

  void linear(Object in, Object weights, const std::string& mode, const std::string& activation, Object out) {
    const Input source = hold(in).rows<const float>();
    const Output target = hold(out).rows<float>();
    const Epilogue epilogue = read_epilogue(mode, activation, optional(weights.attr("bias"), target.width));
    with_panels(weights, 1, operations_.linear, operations_.quantised_linear, [&](auto operation, auto panels) {
      require(source.count == target.count && source.width == panels.depth &&
                  panels_for(target.width, epilogue) == panels.count,
              "linear: shapes differ");
      add(operation, source, panels, epilogue, target);
    });
  }

  void route(Object scores, Object experts, Object weights) {
    const Input source = hold(scores).rows<const float>();
    const auto chosen = hold(experts).rows<int32_t>();
    const Output shares = hold(weights).rows<float>();
    require(chosen.count == source.count && shares.count == source.count && shares.width == chosen.width &&
                chosen.width <= source.width,
            "route: shapes differ");
    add(operations_.route, source, chosen, shares);
  }

  void expert_linear(Object in, Object weights, int64_t count, Object experts, const std::string& mode,
                     const std::string& activation, Object out) {
    const Input source = hold(in).rows<const float>();
    const auto chosen = hold(experts).rows<const int32_t>();
    const Output target = hold(out).rows<float>();
    const Epilogue epilogue = read_epilogue(mode, activation, nullptr);
    const auto add_product = [&](auto operation, auto panels) {
      require(target.count == chosen.count * chosen.width &&
                  (source.count == chosen.count || source.count == target.count) && source.width == panels.depth &&
                  count * panels_for(target.width, epilogue) == panels.count,
              "expert_linear: shapes differ");
      add(operation, source, panels, count, chosen, epilogue, target);
    };
    with_panels(weights, count, operations_.expert_linear, operations_.quantised_expert_linear, add_product);
  }

  void add_experts(Object results, Object weights, Object out) {
    const Input source = hold(results).rows<const float>(), shares = hold(weights).rows<const float>();
    const Output target = hold(out).rows<float>();
    require(shares.count == target.count && source.count == shares.count * shares.width && source.width == target.width,
            "add_experts: shapes differ");
    add(operations_.add_experts, source, shares, target);
  }

  void pair_with_previous(Object in, Object batch, Object state, Object out) {
    const Input source = hold(in).rows<const float>();
    const Output kept = hold(state).rows<float>(), target = hold(out).rows<float>();
    require(target.count == source.count && target.width == 2 * source.width && kept.width == target.width,
            "pair_with_previous: shapes differ");
    add(operations_.pair_with_previous, source, read_batch(batch, source.count), kept, target);
  }

  void rope_and_cache(Object qkv, Object rotations, Object heads, Object batch, Object cache, Object norm) {
    const Output rows = hold(qkv).rows<float>();
    const Input table = hold(rotations).rows<const float>();
    const Cache layer = hold(cache).cache();
    const Heads layout = read_heads(heads, layer, rows.width);
    require(table.width == layout.size, "rope_and_cache: shapes differ");
    add(operations_.rope_and_cache, rows, table, norm.is_none() ? Norm{} : read_norm(norm, 2 * layout.size), layout,
        read_batch(batch, rows.count), layer);
  }

  void attend(Object qkv, Object heads, Object batch, Object cache, Object out, Object slopes) {
    const Input rows = hold(qkv).rows<const float>();
    const Output target = hold(out).rows<float>();
    Cache layer = hold(cache).cache();
    const Heads layout = read_heads(heads, layer, rows.width);
    layer.inputs = arithmetic_.inputs_for(layer.element, layout.size);
    require(target.count == rows.count && target.width == layout.queries * layout.size, "attend: shapes differ");
    const float* alibi = optional(slopes, layout.queries);
    add(operations_.attend, rows, layout, alibi, read_batch(batch, rows.count), layer, target);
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
    add(operations_.sample, rows,
        Draws{hold(slots).vector<const int32_t>(rows.count), hold(positions).vector<const int32_t>(rows.count),
              column<float>(table, "temperature"), column<float>(table, "top_p"), column<float>(table, "min_p"),
              column<int32_t>(table, "top_k"), column<int64_t>(table, "noise_key")},
        hold(out).vector<int32_t>(rows.count));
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
    static const std::map<std::string, Encoding> encodings{
        {"int4", Encoding::int4}, {"int8", Encoding::int8}, {"fp8", Encoding::fp8}};
    const Object scaling = weights.attr("scaling"), scheme = scaling.attr("scheme"), order = scaling.attr("order");
    QuantisedPanels panels{};
    panels.encoding = encodings.at(scheme.attr("encoding").cast<std::string>());
    panels.depth = scaling.attr("inputs").cast<int64_t>();
    const int64_t size = panels.group_size = scheme.attr("group_size").cast<int64_t>();
    require(size > 0 && size <= kLargestGroup && size % kRunInputs == 0, "unsupported group size");
    panels.groups = (panels.depth + size - 1) / size;
    if (!order.is_none()) panels.order = hold(order).vector<const int32_t>(matrices * panels.depth);

    const auto scales = hold(scaling.attr("scales")).panels_of<uint32_t>(panels.groups);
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
            norm.attr("epsilon").cast<float>()};
  }

  static Epilogue read_epilogue(const std::string& mode, const std::string& activation, const float* bias) {
    static const std::map<std::string, Mode> modes{{"store", Mode::store}, {"add", Mode::add}, {"gate", Mode::gate}};
    static const std::map<std::string, Activation> activations{{"none", Activation::none},
                                                               {"silu", Activation::silu},
                                                               {"gelu", Activation::gelu},
                                                               {"gelu_tanh", Activation::gelu_tanh}};
    return {modes.at(mode), activations.at(activation), bias};
  }

  static int64_t panels_for(int64_t outputs, Epilogue epilogue) {
    const int64_t columns = epilogue.mode == Mode::gate ? kHalfPanel : kPanelColumns;
    return (outputs + columns - 1) / columns;
  }

  Batch read_batch(const Object& batch, int64_t tokens) {
    return {hold(batch.attr("slots")).vector<const int32_t>(tokens),
            hold(batch.attr("positions")).vector<const int32_t>(tokens),
            hold(batch.attr("block_tables")).rows<const int32_t>()};
  }

  static Heads read_heads(const Object& heads, Cache cache, int64_t qkv_width) {
    const auto field = [&](const char* name) { return heads.attr(name).cast<int64_t>(); };
    const int64_t window = heads.attr("window").is_none() ? INT32_MAX : field("window");
    const Heads layout{field("queries"), field("size"), field("group_size"), field("group_offset"), window};
    require(field("key_values") == cache.heads && layout.size <= cache.padded_size &&
                qkv_width == (layout.queries + 2 * cache.heads) * layout.size,
            "the heads, the cache and the QKV rows disagree");
    return layout;
  }

  const Operations& operations_;
  const Arithmetic arithmetic_;
  ThreadPool& pool_;
  std::vector<std::function<void()>> steps_;
  std::vector<Object> held_;
};

}  // namespace lockstep

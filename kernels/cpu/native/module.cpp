// The Python module: choice of instruction set, weight packing and programs.

#include <algorithm>
#include <utility>

#include "instruction_sets.h"
#include "program.h"

namespace py = pybind11;

namespace lockstep {
namespace {

template <class Bits>
void scatter_rows(ThreadPool& pool, Rows<const Bits> source, const int64_t* columns, Panels panels) {
  pool.for_each((source.count + kPanelColumns - 1) / kPanelColumns, [&](int64_t task) {
    const int64_t end = std::min(source.count, (task + 1) * kPanelColumns);
    for (int64_t row = task * kPanelColumns; row < end; ++row) {
      const int64_t column = columns[row];
      for (int64_t k = 0; k < panels.depth; ++k) {
        const Bits bits = source[row][k];
        static_cast<Bits*>(panels.data)[panels.place(column, k)] =
            panels.inputs == Inputs::whole ? bits : zero_if_tiny({static_cast<uint16_t>(bits)}).bits;
      }
    }
  });
}

class Processor {
 public:
  Processor(const std::string& instruction_set, int threads, bool rounds_inputs)
      : arithmetic_{rounds_inputs, instruction_set == "avx512_bf16"}, pool_(std::max(threads, 1)) {
    for (const auto& [name, operations] : instruction_sets()) {
      if (name == instruction_set) operations_ = operations;
    }
    if (!operations_) throw std::invalid_argument("this processor cannot run " + instruction_set);
  }

  Program program() { return Program(*operations_, arithmetic_, pool_); }

  // Row i of `weights` becomes column columns[i] of `packed`.
  void pack(py::handle weights, py::handle columns, py::handle packed) {
    const Tensor source(weights);
    const Panels panels = arithmetic_.applied_to(Tensor(packed).panels());
    const auto rows = source.rows_of_bits<const uint16_t>();
    const int64_t* targets = Tensor(columns).vector<const int64_t>(rows.count);
    const auto fits = [&](int64_t column) { return column >= 0 && column < panels.count * kPanelColumns; };
    require(source.element() == panels.element && rows.width == panels.depth &&
                std::all_of(targets, targets + rows.count, fits),
            "pack: the weights do not fit");
    if (panels.element != Element::float32) return scatter_rows(pool_, rows, targets, panels);
    scatter_rows(pool_, source.rows_of_bits<const uint32_t>(), targets, panels);
  }

  // Returns the patches, or nothing if the weights are better left plain.
  std::optional<py::bytearray> compact(py::handle packed, py::handle out) {
    const Panels plain = Tensor(packed).panels();
    const auto target = Tensor(out).rows<int8_t>();
    const int64_t blocks = plain.depth / CompactBlock::kPlainLines;
    require(plain.element == Element::bfloat16 && plain.depth == blocks * CompactBlock::kPlainLines &&
                target.count == plain.count && target.width == compact_panel_bytes(blocks),
            "compact: the weights do not fit");
    const auto patches = lockstep::compact(pool_, static_cast<const uint16_t*>(plain.data), plain.count, blocks, target.data);
    if (!patches) return std::nullopt;
    return py::bytearray(reinterpret_cast<const char*>(patches->data()), patches->size() * sizeof(Patch));
  }

  void round_weights(py::handle weights, const std::string& encoding, py::handle codes, py::handle scales) {
    const Input source = Tensor(weights).rows<const float>();
    const auto bytes = Tensor(codes).rows_of_bits<uint8_t>();
    const auto words = Tensor(scales).rows<int32_t>();
    const QuantisedPanels form{{}, {}, {}, read_encoding(encoding), 0, source.width, (source.width + kRotatedGroup - 1) / kRotatedGroup, kRotatedGroup};
    require(form.is_rotated() && bytes.count == source.count && bytes.width == form.column_bytes() && words.count == source.count &&
                words.width == form.scale_lines(),
            "round_weights: the codes do not fit");
    const py::gil_scoped_release released;
    operations_->round_weights(pool_, source, form.encoding, bytes, words);
  }

  int64_t multiply_at_peak(const std::string& factors) {
    static const std::map<std::string, Factors> kinds{
        {"float32", Factors::float32}, {"bfloat16", Factors::bfloat16}, {"int16", Factors::shorts}, {"int8", Factors::bytes}};
    return operations_->multiply_at_peak(pool_, kinds.at(factors));
  }

  int64_t read_at_peak(py::handle rows, int streams) {
    return operations_->read_at_peak(pool_, Tensor(rows).rows<const float>(), std::max(streams, 1));
  }

 private:
  const Operations* operations_ = nullptr;
  Arithmetic arithmetic_;
  ThreadPool pool_;
};

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("PANEL_COLUMNS") = kPanelColumns;
  module.attr("SOURCE_DIGEST") = LOCKSTEP_SOURCE_DIGEST;
  module.attr("COMPACT_BLOCK_INPUTS") = CompactBlock::kPlainLines;
  module.def("compact_panel_bytes", compact_panel_bytes);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : instruction_sets()) names.push_back(set.first);
    return names;
  });
  py::class_<Program>(module, "Program")
      .def("run", &Program::run, py::call_guard<py::gil_scoped_release>())
      .def("embed", &Program::embed)
      .def("norm", &Program::norm)
      .def("apply_gate", &Program::apply_gate)
      .def("softcap", &Program::softcap)
      .def("linear", &Program::linear)
      .def("route", &Program::route)
      .def("keep_experts", &Program::keep_experts)
      .def("expert_linear", &Program::expert_linear)
      .def("sum_experts", &Program::sum_experts)
      .def("pair_with_previous", &Program::pair_with_previous)
      .def("rope_and_cache", &Program::rope_and_cache)
      .def("attend", &Program::attend)
      .def("rope_and_cache_latent", &Program::rope_and_cache_latent)
      .def("attend_latent", &Program::attend_latent)
      .def("causal_conv", &Program::causal_conv)
      .def("linear_attention", &Program::linear_attention)
      .def("apply_bitmask", &Program::apply_bitmask)
      .def("penalise", &Program::penalise)
      .def("sample", &Program::sample)
      .def("cut_off", &Program::cut_off)
      .def("log_sum_exp", &Program::log_sum_exp)
      .def("all_gather", &Program::all_gather)
      .def("all_reduce", &Program::all_reduce);
  py::class_<Exchange>(module, "Exchange").def(py::init<int, int, int, double>());
  py::class_<Processor>(module, "Processor")
      .def(py::init<const std::string&, int, bool>())
      .def("program", &Processor::program, py::keep_alive<0, 1>())
      .def("round_weights", &Processor::round_weights)
      .def("multiply_at_peak", &Processor::multiply_at_peak)
      .def("read_at_peak", &Processor::read_at_peak)
      .def("pack", &Processor::pack)
      .def("compact", &Processor::compact);
}

}  // namespace lockstep

// Views of PyTorch tensors, read through their Python attributes so that the build needs no PyTorch.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "operations.h"

namespace lockstep {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

class Tensor {
 public:
  explicit Tensor(pybind11::handle tensor)
      : data_(reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>())),
        dtype_(pybind11::str(tensor.attr("dtype"))),
        shape_(tensor.attr("shape").cast<std::vector<int64_t>>()),
        strides_(tensor.attr("stride")().cast<std::vector<int64_t>>()) {
    require(tensor.attr("is_cpu").cast<bool>(), "expected a tensor on the CPU");
    require(!shape_.empty() && (shape_.back() <= 1 || strides_.back() == 1), "expected contiguous rows");
  }

  Element element() const {
    if (dtype_ == "torch.bfloat16") return Element::bfloat16;
    if (dtype_ == "torch.float16") return Element::float16;
    expect<float>();
    return Element::float32;
  }

  template <class T>
  T* vector(int64_t at_least) const {
    expect<T>();
    require(shape_.size() == 1 && shape_[0] >= at_least, "expected a longer vector");
    return static_cast<T*>(data_);
  }

  template <class T>
  Rows<T> rows() const {
    expect<T>();
    return rows_of_bits<T>();
  }

  template <class T>
  Rows<T> rows_of_bits() const {
    require(shape_.size() == 2, "expected a matrix");
    return {static_cast<T*>(data_), shape_[0], shape_[1], strides_[0]};
  }

  Panels panels() const {
    require(shape_.size() == 3 && shape_[2] == kPanelColumns, "expected packed weights");
    return {data_, element(), shape_[0], shape_[1]};
  }

  // `[panels][bytes]`, as `compact` wrote them.
  Panels compact_panels(const Tensor& patches) const {
    const auto bytes = rows<int8_t>();
    const int64_t blocks = bytes.width / sizeof(CompactBlock);
    require(bytes.width == compact_panel_bytes(blocks), "expected compact weights");
    return {data_, Element::bfloat16, bytes.count, blocks * CompactBlock::kPlainLines, Inputs::whole,
            reinterpret_cast<const Patch*>(patches.vector<const int32_t>(bytes.count))};
  }

  // Packed codes or scales, as a row of `lines` words for each panel.
  template <class Word>
  Rows<const Word> panels_of(int64_t lines) const {
    expect<Word>();
    require(shape_.size() == 3 && shape_[1] == lines && shape_[2] == kPanelColumns, "expected packed codes or scales");
    return {static_cast<const Word*>(data_), shape_[0], lines * kPanelColumns, strides_[0]};
  }

  Cache cache() const {
    require(shape_.size() == 5 && shape_[2] == 2 && shape_[3] == kBlockTokens, "expected a cache");
    return planes(shape_[1]);
  }

  Cache latent_cache() const {
    require(shape_.size() == 3 && shape_[1] == kBlockTokens, "expected a latent cache");
    return planes(1);
  }

  int64_t length() const { return shape_[0]; }

 private:
  Cache planes(int64_t heads) const {
    const int64_t width = shape_.back(), plane_size = kBlockTokens * width;
    const bool is_float8 = dtype_ == "torch.uint8";
    if (!is_float8 && dtype_ != "torch.int8") return {data_, element(), false, heads, width, plane_size};
    return {data_, std::nullopt, is_float8, heads, width - int64_t{sizeof(float)}, plane_size};
  }

  template <class T>
  void expect() const {
    const std::string wanted = (std::is_floating_point_v<T> ? "torch.float" : "torch.int") + std::to_string(8 * sizeof(T));
    if (dtype_ != wanted) throw std::invalid_argument("expected " + wanted + ", not " + dtype_);
  }

  void* data_;
  std::string dtype_;
  std::vector<int64_t> shape_, strides_;
};

}  // namespace lockstep

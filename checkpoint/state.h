#pragma once

#include <complex>
#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "shardmesh/device/quantized.h"
#include "shardmesh/device/view.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// What a checkpoint holds: tensors and plain values, in nested dicts, lists and tuples. A leaf's
/// name is the keys and indices that lead to it, joined by dots.
///
///     State::Dict{{"model", State::Dict{{"w", weight}}}, {"step", 7}}  // "model.w" and "step"
class State {
 public:
  /// A template only because State is not complete yet.
  template <class Self>
  struct KeyAndValue {
    Self key;
    Self value;
  };
  using Entry = KeyAndValue<State>;
  using List = std::vector<State>;
  using Dict = std::vector<Entry>;
  struct Tuple {
    List items;
  };
  struct Bytes {
    std::string data;
  };
  /// One that 64 bits cannot hold, as in "-0x10000000000000000".
  struct BigInteger {
    std::string hexadecimal;
  };
  /// A small array that is kept as a plain value, such as a generator's state.
  struct Array {
    /// What Python makes of it.
    enum class Origin : std::uint8_t { kNumPy, kNumPyScalar, kTorch };

    DType dtype;
    Dims shape;
    std::string data;  ///< Dense and row-major.
    Origin origin = Origin::kNumPy;
  };
  /// A plain value that each rank has its own of.
  class PerRank {
   public:
    explicit PerRank(State value);
    const State& value() const { return *value_; }

   private:
    std::shared_ptr<const State> value_;
  };
  /// A Layout stands for a tensor that a load is to make. Text is UTF-8.
  using Content =
      std::variant<std::monostate, bool, std::int64_t, BigInteger, double, std::complex<double>,
                   std::string, Bytes, Array, List, Tuple, Dict, PerRank, View, Layout>;

  /// None.
  State() = default;
  // NOLINTBEGIN(google-explicit-constructor): so that a state can be written in braces.
  State(bool truth) : content_(truth) {}
  template <std::integral Integer>
  State(Integer integer) : content_(static_cast<std::int64_t>(integer)) {}
  State(BigInteger integer) : content_(std::move(integer)) {}
  State(double real) : content_(real) {}
  State(std::complex<double> number) : content_(number) {}
  State(std::string text) : content_(std::move(text)) {}
  State(const char* text) : content_(std::string(text)) {}
  State(Bytes bytes) : content_(std::move(bytes)) {}
  State(Array array) : content_(std::move(array)) {}
  State(List list) : content_(std::move(list)) {}
  State(Tuple tuple) : content_(std::move(tuple)) {}
  State(Dict dict) : content_(std::move(dict)) {}
  State(PerRank own) : content_(std::move(own)) {}
  State(View view) : content_(std::move(view)) {}
  State(DTensor tensor) : content_(View(std::move(tensor))) {}
  State(const Quantized& tensor) : content_(View(tensor)) {}
  State(Layout layout) : content_(std::move(layout)) {}
  // NOLINTEND(google-explicit-constructor)

  const Content& content() const { return content_; }
  /// Null if it is something else.
  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&content_);
  }
  template <class T>
  T* get_if() {
    return std::get_if<T>(&content_);
  }
  /// Throws std::bad_variant_access if it is something else.
  template <class T>
  const T& get() const {
    return std::get<T>(content_);
  }
  /// Throws InvalidArgument unless it is a dict with that key.
  const State& at(std::string_view key) const;

 private:
  Content content_;
};

}  // namespace shardmesh
#pragma GCC visibility pop

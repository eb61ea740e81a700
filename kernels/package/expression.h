#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/core/shape.h"

namespace shardmesh::kernels {

/// What a name in an expression refers to.
struct Symbol {
  enum Kind : std::uint8_t {
    kInteger,    ///< One slot. With `choices`, it holds an index into them.
    kDimension,  ///< Three slots: the local extent, the global extent and the offset.
    kType,       ///< Two slots: an index into `choices`, and the bytes in an element.
    kTensor,     ///< `index` is into the shapes.
    kOpaque,     ///< Such as a float: expressions cannot use it.
  };

  Kind kind = kInteger;
  std::size_t index = 0;
  std::vector<std::string> choices;
};
using Symbols = std::map<std::string, Symbol, std::less<>>;

/// The values of the symbols on one device.
struct Scope {
  Dims slots;
  std::vector<Dims> shapes;
};

/// A manifest's 64-bit integer arithmetic, which docs/kernel-packages.md defines. Immutable.
class Expression {
 public:
  Expression() : Expression(0) {}
  explicit Expression(std::int64_t constant);
  /// `where` starts each message. Throws ParseError.
  Expression(std::string where, std::string_view text, const Symbols& symbols);

  /// Throws InvalidArgument on overflow, and on division by zero.
  std::int64_t operator()(const Scope& scope) const { return evaluate(nodes_.back(), scope); }
  /// Likewise, and also if the value is not from 0 to `most`.
  std::int64_t count(const Scope& scope, std::int64_t most) const;

  const std::string& text() const { return text_; }
  bool reads_slot(std::size_t slot) const;

 private:
  enum class Op : std::uint8_t;
  struct Node {
    Op op;
    std::int64_t value = 0;  // A constant, or the index of a slot or a shape.
    std::vector<std::size_t> operands;
  };
  class Parser;

  std::int64_t evaluate(const Node& node, const Scope& scope) const;
  std::int64_t combine(Op op, std::int64_t a, std::int64_t b) const;
  [[noreturn]] void refuse(std::string_view fault) const;

  std::string where_;
  std::string text_;
  std::vector<Node> nodes_;  // Each after its operands.
};

}  // namespace shardmesh::kernels

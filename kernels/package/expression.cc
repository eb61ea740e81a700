#include "shardmesh/kernels/package/expression.h"

#include <algorithm>
#include <array>
#include <bit>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/scanner.h"
#include "shardmesh/core/text.h"

namespace shardmesh::kernels {

enum class Expression::Op : std::uint8_t {
  kConstant,
  kSlot,
  kNumel,
  kRank,
  kExtent,
  kStride,
  kSelect,
  kOr,
  kAnd,
  kEqual,
  kUnequal,
  kLess,
  kAtMost,
  kGreater,
  kAtLeast,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kModulo,
  kCeilDivide,
  kMin,
  kMax,
  kPow2,
};

/// Each method appends the nodes of what it reads, and returns the index of the last.
class Expression::Parser {
 public:
  Parser(Expression& out, const Symbols& symbols)
      : in_(out.where_, out.text_), nodes_(out.nodes_), symbols_(symbols) {}

  void read() {
    // This also bounds the depth of both the parser and the evaluation.
    constexpr std::size_t kLongest = 512;
    if (in_.rest().size() > kLongest) in_.fail("it is too long; name its parts in constants");
    conditional();
    in_.skip_spaces();
    in_.expect_end();
  }

 private:
  struct Infix {
    std::string_view token;
    int level;
    Op op;
  };
  static constexpr std::array<Infix, 13> kInfixes = {{{"||", 0, Op::kOr},
                                                      {"&&", 1, Op::kAnd},
                                                      {"==", 2, Op::kEqual},
                                                      {"!=", 2, Op::kUnequal},
                                                      {"<=", 3, Op::kAtMost},
                                                      {">=", 3, Op::kAtLeast},
                                                      {"<", 3, Op::kLess},
                                                      {">", 3, Op::kGreater},
                                                      {"+", 4, Op::kAdd},
                                                      {"-", 4, Op::kSubtract},
                                                      {"*", 5, Op::kMultiply},
                                                      {"/", 5, Op::kDivide},
                                                      {"%", 5, Op::kModulo}}};

  std::size_t add(Op op, std::vector<std::size_t> operands, std::int64_t value = 0) {
    nodes_.push_back({op, value, std::move(operands)});
    return nodes_.size() - 1;
  }
  std::size_t constant(std::int64_t value) { return add(Op::kConstant, {}, value); }
  std::size_t slot(std::size_t index) {
    return add(Op::kSlot, {}, static_cast<std::int64_t>(index));
  }

  void expect(std::string_view token) {
    if (!in_.accept_spaced(token)) in_.fail_expecting(quote(token));
  }

  std::size_t conditional() {
    const std::size_t condition = binary(0);
    if (!in_.accept_spaced("?")) return condition;
    const std::size_t then = conditional();
    expect(":");
    return add(Op::kSelect, {condition, then, conditional()});
  }

  std::size_t binary(int lowest) {
    for (std::size_t left = unary();;) {
      in_.skip_spaces();
      const auto* infix = std::find_if(kInfixes.begin(), kInfixes.end(), [&](const Infix& each) {
        return in_.rest().starts_with(each.token);
      });
      if (infix == kInfixes.end() || infix->level < lowest) return left;
      in_.accept(infix->token);
      left = add(infix->op, {left, binary(infix->level + 1)});
    }
  }

  std::size_t unary() {
    if (in_.accept_spaced("-")) return add(Op::kSubtract, {constant(0), unary()});
    if (in_.accept_spaced("!")) return add(Op::kEqual, {constant(0), unary()});
    if (in_.accept_spaced("(")) {
      const std::size_t inner = conditional();
      expect(")");
      return inner;
    }
    if (!in_.done() && in_.rest()[0] >= '0' && in_.rest()[0] <= '9') {
      return constant(in_.count("a number"));
    }
    const std::size_t start = in_.offset();
    const std::string_view word = in_.word();
    if (word.empty()) in_.fail_expecting("a number or a name");
    if (!in_.accept_spaced("(")) return variable(word, start);
    const std::size_t result = function(word, start);
    expect(")");
    return result;
  }

  const Symbol& find(std::string_view word, std::size_t start) const {
    if (const auto found = symbols_.find(word); found != symbols_.end()) return found->second;
    std::vector<std::string> names;
    for (const auto& entry : symbols_) names.push_back(entry.first);
    in_.fail_at(start, fmt::format("unknown name {}; use {}", quote(word), fmt::join(names, ", ")));
  }

  std::size_t variable(std::string_view word, std::size_t start) {
    const Symbol& symbol = find(word, start);
    if (symbol.kind == Symbol::kTensor || symbol.kind == Symbol::kOpaque) {
      in_.fail_at(start, fmt::format("{} is not a signed 64-bit integer", quote(word)));
    }
    if (symbol.choices.empty()) return slot(symbol.index);
    const bool equal = in_.accept_spaced("==");
    if (!equal && !in_.accept_spaced("!=")) in_.fail_expecting("== or != and a value in quotes");
    in_.expect("'");
    const std::size_t at = in_.offset();
    const auto found = std::find(symbol.choices.begin(), symbol.choices.end(), in_.until("'"));
    if (found == symbol.choices.end()) {
      in_.fail_at(at, fmt::format("{} is one of {}", word, fmt::join(symbol.choices, ", ")));
    }
    in_.expect("'");
    return add(equal ? Op::kEqual : Op::kUnequal,
               {slot(symbol.index), constant(found - symbol.choices.begin())});
  }

  std::size_t argument(Symbol::Kind kind, std::string_view noun) {
    const std::size_t start = in_.offset();
    const Symbol& symbol = find(in_.word(), start);
    if (symbol.kind != kind) in_.fail_at(start, fmt::format("expected {}", noun));
    return symbol.index;
  }

  std::size_t function(std::string_view name, std::size_t start) {
    if (name == "global") return slot(argument(Symbol::kDimension, "a dimension") + 1);
    if (name == "offset") return slot(argument(Symbol::kDimension, "a dimension") + 2);
    if (name == "sizeof") return slot(argument(Symbol::kType, "a type variable") + 1);
    if (name == "pow2") return add(Op::kPow2, {conditional()});
    if (name == "min" || name == "max" || name == "cdiv") {
      const std::size_t first = conditional();
      expect(",");
      const Op op = name == "min" ? Op::kMin : name == "max" ? Op::kMax : Op::kCeilDivide;
      return add(op, {first, conditional()});
    }
    const bool whole = name == "numel" || name == "rank";
    if (!whole && name != "extent" && name != "stride") {
      in_.fail_at(start,
                  "unknown function; use min, max, cdiv, pow2, numel, rank, extent, stride, "
                  "sizeof, global or offset");
    }
    const auto tensor = static_cast<std::int64_t>(argument(Symbol::kTensor, "a tensor"));
    if (whole) return add(name == "rank" ? Op::kRank : Op::kNumel, {}, tensor);
    expect(",");
    return add(name == "extent" ? Op::kExtent : Op::kStride, {conditional()}, tensor);
  }

  Scanner in_;
  std::vector<Node>& nodes_;
  const Symbols& symbols_;
};

Expression::Expression(std::int64_t constant)
    : text_(std::to_string(constant)), nodes_{{Op::kConstant, constant}} {}

Expression::Expression(std::string where, std::string_view text, const Symbols& symbols)
    : where_(std::move(where)), text_(text) {
  Parser(*this, symbols).read();
}

std::int64_t Expression::count(const Scope& scope, std::int64_t most) const {
  const std::int64_t value = (*this)(scope);
  if (value < 0 || value > most) refuse(fmt::format("is {}, and not from 0 to {}", value, most));
  return value;
}

bool Expression::reads_slot(std::size_t slot) const {
  return std::any_of(nodes_.begin(), nodes_.end(), [&](const Node& node) {
    return node.op == Op::kSlot && node.value == static_cast<std::int64_t>(slot);
  });
}

void Expression::refuse(std::string_view fault) const {
  fail("{}: for this call, {} {}", where_, quote(text_), fault);
}

std::int64_t Expression::evaluate(const Node& node, const Scope& scope) const {
  const auto operand = [&](std::size_t k) { return evaluate(nodes_[node.operands[k]], scope); };
  switch (node.op) {
    case Op::kConstant:
      return node.value;
    case Op::kSlot:
      return scope.slots[node.value];
    case Op::kNumel:
      return num_elements(scope.shapes[node.value]);
    case Op::kRank:
      return std::ssize(scope.shapes[node.value]);
    case Op::kExtent:
    case Op::kStride: {
      // A missing dimension broadcasts, as one of extent 1 does.
      const Dims& shape = scope.shapes[node.value];
      std::int64_t dim = operand(0);
      if (dim < 0) dim += std::ssize(shape);
      const std::int64_t extent = dim >= 0 && dim < std::ssize(shape) ? shape[dim] : 1;
      return node.op == Op::kExtent ? extent : extent == 1 ? 0 : dense_strides(shape)[dim];
    }
    case Op::kSelect:
      return operand(operand(0) != 0 ? 1 : 2);
    case Op::kOr:
      return operand(0) != 0 || operand(1) != 0 ? 1 : 0;
    case Op::kAnd:
      return operand(0) != 0 && operand(1) != 0 ? 1 : 0;
    case Op::kPow2: {
      const std::int64_t least = std::max<std::int64_t>(operand(0), 1);
      if (least > std::int64_t{1} << 62) refuse("overflows 64 bits");
      return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(least)));
    }
    default:
      return combine(node.op, operand(0), operand(1));
  }
}

std::int64_t Expression::combine(Op op, std::int64_t a, std::int64_t b) const {
  __extension__ using Wide = __int128;
  const auto floor_divide = [&](Wide numerator) {
    if (b == 0) refuse("divides by zero");
    return numerator / b - (numerator % b != 0 && (numerator < 0) != (b < 0) ? 1 : 0);
  };
  const auto exact = [&]() -> Wide {
    switch (op) {
      case Op::kEqual:
        return a == b ? 1 : 0;
      case Op::kUnequal:
        return a != b ? 1 : 0;
      case Op::kLess:
        return a < b ? 1 : 0;
      case Op::kAtMost:
        return a <= b ? 1 : 0;
      case Op::kGreater:
        return a > b ? 1 : 0;
      case Op::kAtLeast:
        return a >= b ? 1 : 0;
      case Op::kAdd:
        return Wide{a} + b;
      case Op::kSubtract:
        return Wide{a} - b;
      case Op::kMultiply:
        return Wide{a} * b;
      case Op::kDivide:
        return floor_divide(a);
      case Op::kModulo:
        return a - floor_divide(a) * b;
      case Op::kCeilDivide:
        return -floor_divide(-Wide{a});
      default:
        return op == Op::kMin ? std::min(a, b) : std::max(a, b);
    }
  }();
  if (exact < INT64_MIN || exact > INT64_MAX) refuse("overflows 64 bits");
  return static_cast<std::int64_t>(exact);
}

}  // namespace shardmesh::kernels

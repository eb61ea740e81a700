#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/core/shape.h"

#pragma GCC visibility push(default)
namespace shardmesh::kernels {

/// What splitting a named dimension does to a function's results.
struct Sharding {
  enum Kind : std::uint8_t {
    kWhole,     ///< It may not be split.
    kParallel,  ///< Every output has it, and is split alike.
    kReduced,   ///< An output that lacks it is left pending.
  };

  Kind kind = kWhole;
  Reduction reduction = Reduction::kSum;
  /// Whether a shard must be one range of it, because the function uses the shard's offset.
  bool contiguous = false;

  /// "whole", "parallel", "sum", "prod", "min" or "max".
  static Sharding parse(std::string_view text);
};

struct Dimension {
  static constexpr std::int64_t kUnknown = -1;

  std::string name;
  Sharding sharding;
  std::int64_t extent = kUnknown;
};

/// A rule applied to shapes: each operand's dimensions, as indices into `dimensions`. Those of the
/// rule come first and in its order, then those that "..." stands for.
struct Signature {
  using Operand = std::vector<std::size_t>;

  std::vector<Dimension> dimensions;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;

  Dims shape(const Operand& operand) const;
};

/// Names the dimensions of a function's inputs and outputs, which gives their shapes and layouts.
/// A number is a dimension of that extent. "..." stands for any more, which broadcast as in NumPy.
/// An immutable value, safe to share between threads.
class Rule {
 public:
  struct Operand {
    std::string label;  ///< For messages, as in "input 'x'".
    std::vector<std::string> dims;
  };

  /// A name with no sharding is whole; so is one that an operand has twice, or that no input has.
  /// Throws InvalidArgument, naming `operation`.
  Rule(std::string_view operation, std::vector<Operand> inputs, std::vector<Operand> outputs,
       const std::map<std::string, Sharding>& shardings);

  /// Reads "mk,kn->mn", where each letter is a name, or with spaces between longer names,
  /// "rows k, k cols -> rows cols". Any name that is not in `whole` may be split, and an output
  /// that lacks it is reduced over it. Throws ParseError or InvalidArgument.
  static Rule parse(std::string_view text, Reduction reduction = Reduction::kSum,
                    const std::vector<std::string>& whole = {});

  const std::vector<Operand>& inputs() const { return inputs_; }
  const std::vector<Operand>& outputs() const { return outputs_; }
  /// The names and numbers, without "...".
  const std::vector<Dimension>& dimensions() const { return dimensions_; }

  /// Checks the inputs' shapes. The extent of a name that only outputs have stays unknown.
  Signature bind(std::string_view operation, std::span<const Dims> shapes) const;

 private:
  std::size_t index_of(std::string_view name) const;
  void check_outputs(std::string_view operation, const Dimension& dimension) const;

  std::vector<Operand> inputs_;
  std::vector<Operand> outputs_;
  std::vector<Dimension> dimensions_;
  Sharding ellipsis_;
};

}  // namespace shardmesh::kernels
#pragma GCC visibility pop

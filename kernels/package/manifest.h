#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shardmesh/core/json.h"
#include "shardmesh/kernels/call.h"
#include "shardmesh/kernels/package/expression.h"
#include "shardmesh/kernels/rule.h"

namespace shardmesh::kernels {

/// A package's contract, checked; docs/kernel-packages.md defines its text. Slots are those of a
/// Scope, whose shapes are the inputs' and then the outputs'.
struct Manifest {
  static constexpr std::size_t kArchSlot = 0;
  static constexpr std::size_t kMultiprocessorsSlot = 1;
  /// The rule's dimensions come first.
  static constexpr std::size_t slot_of_dimension(std::size_t index) { return 2 + 3 * index; }

  /// A type variable, or with no name, a tensor's fixed dtype.
  struct Type {
    std::string name;
    std::vector<DType> choices;
    std::size_t slot;
  };

  struct Tensor {
    std::string name;
    std::size_t type;
  };

  struct Scalar {
    /// The value for the kernel, and for expressions. Throws InvalidArgument, starting with
    /// `where`.
    std::pair<Parameter, std::int64_t> convert(
        std::string_view where, const std::variant<Number, std::string>& value) const;

    std::string name;
    std::string section;  ///< "inputs", "attrs" or "args".
    std::string type;
    std::vector<std::string> choices;  ///< Of a string, which the kernel gets as an index.
    std::optional<std::variant<Number, std::string>> fallback;
    std::size_t slot;
  };

  struct Argument {
    enum Kind : std::uint8_t { kTensor, kZeroed, kWorkspace, kScalar, kInteger };

    Kind kind;
    std::size_t index = 0;  ///< Of the tensor or the scalar; the workspace follows the tensors.
    std::string type;
    Expression value;

    bool is_buffer() const { return kind <= kWorkspace; }
  };

  struct Constant {
    std::string name;
    Expression value;
    std::size_t slot;
  };

  /// One implementation.
  struct Variant {
    Expression when{1};
    bool is_ptx = false;
    std::string file;
    std::string entry;
    std::vector<Constant> constants;
    std::vector<Expression> grid;
    Expression num_warps{4};
    Expression num_ctas{1};
    Expression shared_bytes;
    Expression workspace_bytes;
    std::optional<std::uint32_t> global_scratch_size;
    std::optional<std::uint32_t> global_scratch_align;
    std::vector<Argument> arguments;

    /// The index of each buffer that it takes.
    std::vector<std::size_t> buffers() const;
  };

  /// Throws InvalidArgument.
  static Manifest parse(std::string_view text);

  std::size_t num_inputs() const { return rule.inputs().size(); }

  Rule rule;
  std::string op;
  std::vector<Type> types;
  std::vector<Tensor> tensors;  ///< The inputs, then the outputs.
  std::vector<Scalar> scalars;
  /// For dimensions that only outputs have, by index in the rule. They see global extents.
  std::vector<std::pair<std::size_t, Expression>> extents;
  std::vector<Variant> variants;
  bool autotune = false;
  std::size_t num_slots = 0;
};

/// Reads manifest.json or metadata.json.
JsonDocument read_package_json(std::string_view file, std::string_view text);

}  // namespace shardmesh::kernels

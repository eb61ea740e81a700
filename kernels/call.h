#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#pragma GCC visibility push(default)
/// A compiled kernel and one launch of it, as jaxlib's Triton module describes them. These are
/// plain values: nothing is compiled or checked until a launch.
namespace shardmesh::kernels {

/// One entry of compiled code. Immutable, cheap to copy, and safe to share between threads.
class Code {
 public:
  struct Fields {
    std::string entry;
    std::string ptx;
    std::string ttir;                      ///< Carried; has no effect.
    std::uint32_t compute_capability = 0;  ///< 90 for 9.0.
    std::string cubin;                     ///< Used in place of the PTX on a GPU that matches.
  };

  explicit Code(Fields fields);

  const Fields* operator->() const { return &data_->fields; }
  /// The SHA-256 of all that decides what runs.
  const std::string& digest() const { return data_->digest; }

 private:
  struct Data {
    Fields fields;
    std::string digest;
  };
  std::shared_ptr<const Data> data_;
};

struct Kernel {
  Code code;
  std::uint32_t num_warps = 4;
  std::uint32_t num_ctas = 1;  ///< Blocks in a cluster; the grid counts clusters.
  std::uint32_t shared_mem_bytes = 0;
  std::optional<std::uint32_t> global_scratch_size;  ///< Bytes for each block.
  std::optional<std::uint32_t> global_scratch_align;
  /// Whether the entry may end in Triton's two scratch pointers. Not serialised.
  bool takes_scratch = true;
};

/// A pointer to the next buffer. 0 turns either field off.
struct ArrayParameter {
  std::uint64_t bytes_to_zero = 0;  ///< Cleared before every launch.
  std::uint64_t ptr_divisibility = 0;
};

/// A tensor map of the next buffer. The lists are outermost first, and count elements.
struct TmaParameter {
  std::uint32_t elem_type = 0;  ///< A CUtensorMapDataType.
  std::uint32_t swizzle = 0;    ///< 0 for none; 1, 2 or 3 for 32, 64 or 128 bytes.
  std::vector<std::uint64_t> shape;
  std::vector<std::uint64_t> strides;
  std::vector<std::uint32_t> block_shape;
  std::uint32_t oob_fill = 0;  ///< 0 for zeros, 1 for NaN.
};

using Parameter = std::variant<ArrayParameter, TmaParameter, bool, std::int32_t, std::uint32_t,
                               std::int64_t, std::uint64_t, float, double>;

inline bool takes_buffer(const Parameter& parameter) {
  return std::holds_alternative<ArrayParameter>(parameter) ||
         std::holds_alternative<TmaParameter>(parameter);
}

/// A scalar as a dynamic language has it. Only an integer of 2^63 or more need be unsigned.
using Number = std::variant<bool, std::int64_t, std::uint64_t, double>;

/// A bool as "i1" or "B", an integer as "i32", "u32", "i64" or "u64", or a float as "fp32" or
/// "fp64". Throws InvalidArgument for any other pair, and for an integer that does not fit.
Parameter scalar_parameter(Number value, std::string_view dtype);

struct KernelCall {
  Kernel kernel;
  std::array<std::uint32_t, 3> grid = {1, 1, 1};  ///< With a zero, buffers are only cleared.
  std::vector<Parameter> parameters;              ///< Without the two scratch pointers.

  bool has_empty_grid() const { return grid[0] == 0 || grid[1] == 0 || grid[2] == 0; }
};

/// Calls that compute the same thing. The first launch times them, and keeps the fastest.
struct AutotunedCall {
  struct Config {
    KernelCall call;
    std::string description;
  };
  /// An input that the kernel overwrites. Tuning saves its first bytes and puts them back.
  struct Alias {
    std::uint32_t input = 0;   ///< An index into the buffers.
    std::uint32_t output = 0;  ///< Carried; the input is restored whatever this says.
    std::uint64_t bytes = 0;
  };

  std::string name;
  std::vector<Config> configs;
  std::vector<Alias> aliases;
};

using AnyCall = std::variant<KernelCall, AutotunedCall>;

/// Visits the call itself, or each candidate.
template <class Visit>
void for_each_candidate(const AnyCall& call, Visit visit) {
  if (const auto* plain = std::get_if<KernelCall>(&call)) return visit(*plain);
  for (const auto& config : std::get<AutotunedCall>(call).configs) visit(config.call);
}

}  // namespace shardmesh::kernels
#pragma GCC visibility pop

#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "shardmesh/core/dtype.h"
#include "shardmesh/runtime/backend.h"

/// Writes elements whose values follow from their indices in the whole tensor.
namespace shardmesh {

struct Generator {
  enum class Kind : std::uint8_t { kConstant, kUniform, kNormal };

  Kind kind = Kind::kConstant;
  /// Real floating point, or an integer for kUniform. The elements of kConstant are bytes.
  DType dtype = DType::kUInt8;
  /// Byte i of a constant is `pattern[i % 16]`.
  std::array<std::uint8_t, 16> pattern{};
  std::uint64_t seed = 0;
  /// A float is `offset + scale * x`; a uniform one is then kept within [least, most].
  double offset = 0;
  double scale = 1;
  double least = 0;
  double most = 0;
  /// An integer is `first` plus a number below `count`, modulo 2^64.
  std::uint64_t first = 0;
  std::uint64_t count = 1;
};

/// Rows of elements that are adjacent both in memory and in the whole tensor. None is empty.
struct GeneratedBox {
  static constexpr int kMostDims = 3;
  struct Dim {
    std::int64_t extent = 1;
    std::int64_t local_stride = 0;  ///< In elements, as is the other.
    std::int64_t global_stride = 0;
  };

  void* data = nullptr;
  std::int64_t global_start = 0;  ///< The row-major index of the first element.
  std::int64_t row_length = 0;
  std::int64_t num_dims = 0;
  std::array<Dim, kMostDims> dims;  ///< Those that number the rows, minor to major.
};

/// Returns the number of launches. On a GPU it queues them, and does not block.
std::int64_t generate(const Generator& generator, std::span<const GeneratedBox> boxes,
                      Memory memory, const QueuePtr& queue);

/// The GPU's part of `generate`.
std::int64_t generate_on_gpu(const Generator& generator, std::span<const GeneratedBox> boxes,
                             int ordinal, const QueuePtr& queue);

}  // namespace shardmesh

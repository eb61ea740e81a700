#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/sparse/sparse.h"

namespace shardmesh {

/// The entries of a sparse tensor, in host memory.
class Entries {
 public:
  using Index = std::span<const std::int64_t>;

  Entries(std::size_t rank, DType dtype)
      : rank_(rank), dtype_(dtype), item_(static_cast<std::size_t>(size_of(dtype))) {}

  /// Copies and checks them. Throws InvalidArgument, naming `what`.
  static Entries read(std::string_view what, const SparseTensor& tensor, Device& device);
  SparseTensor write(const Dims& shape, Memory memory, Device& device) const;
  /// In host memory. Repeated entries add up in their order, in at least float32; they must be
  /// neighbours.
  Tensor to_dense(std::string_view operation, const Dims& shape, Device& device) const;

  std::size_t size() const { return values_.size() / item_; }
  Index index(std::size_t entry) const { return {indices_.data() + entry * rank_, rank_}; }
  const std::byte* value(std::size_t entry) const { return values_.data() + entry * item_; }
  void add(Index index, const std::byte* value);

  /// By index, and then by the value's bytes, so the order does not depend on the route they took.
  void sort();

  /// The entries as a message; `add_encoded` reads one back.
  std::string encode() const;
  void add_encoded(std::span<const std::byte> message);

 private:
  std::size_t rank_;
  DType dtype_;
  std::size_t item_;
  std::vector<std::int64_t> indices_;
  std::vector<std::byte> values_;
};

/// The same memory, labelled with a logical device.
SparseTensor on_device(const SparseTensor& tensor, std::int32_t device_index);

/// A dense tensor over `data`, which must outlive its use.
Tensor host_view(const void* data, DType dtype, Dims shape);

}  // namespace shardmesh

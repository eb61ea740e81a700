#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shardmesh/core/dtype.h"
#include "shardmesh/core/shape.h"

namespace shardmesh {

/// A byte in one of the buffers whose pointers are given when the work runs.
struct Address {
  std::int32_t base = 0;
  std::int64_t offset = 0;

  bool operator==(const Address&) const = default;
};

/// A strided view of a box.
struct Operand {
  Address address;
  Dims strides;  ///< In bytes; may be zero or negative.
};

/// All the work that a back end does: reads a box from the sources, reduces it if there are
/// several, casts it, and writes it to every destination. With no source, it writes `fill`, or
/// else the identity of `reduction`, which is then a sum or a product.
struct BoxOp {
  Dims extent;
  std::vector<Operand> sources;
  std::vector<Operand> destinations;
  DType from = DType::kUInt8;
  DType to = DType::kUInt8;
  Reduction reduction = Reduction::kSum;
  std::optional<Fill> fill;

  /// Whether it moves bytes without looking at them.
  bool is_plain_copy() const { return sources.size() == 1 && from == to; }
  /// Whether every operand's elements are adjacent along the last dimension.
  bool has_dense_rows() const;

  template <class Visit>
  void for_each_operand(Visit visit) {
    for (Operand& operand : sources) visit(operand);
    for (Operand& operand : destinations) visit(operand);
  }

  /// Drops dimensions of size 1 and merges neighbours where every operand allows, keeping the
  /// elements' order. Leaves at least one dimension.
  void merge_dims();
  /// Reorders the dimensions so that the first destination is written in address order; merges.
  void sort_dims();
  /// Keeps only `range` of one dimension.
  void narrow(std::size_t dim, Range range);
};

/// A box that lies row-major, with no gaps, from `address` on.
Operand dense_operand(Address address, const Dims& extent, DType dtype);

/// Appends ops that cover `part` of the elements of `op`, in row-major order.
void append_part(BoxOp op, Range part, std::vector<BoxOp>& out);

/// Where `part` of a box starts, if its elements lie in order with no gaps.
std::optional<Address> contiguous_part(const Dims& extent, Address address, const Dims& strides,
                                       DType dtype, Range part);

}  // namespace shardmesh

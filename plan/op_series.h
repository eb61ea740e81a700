#pragma once

#include <cstdint>
#include <vector>

#include "shardmesh/plan/box_op.h"

namespace shardmesh {

/// An Operand whose strides are kept elsewhere. Equal strides of one series are the same object.
struct OperandRef {
  Address address;
  const Dims* strides;
};

/// A BoxOp that costs no allocation to make again, for some `part` of the elements of its box.
struct OpSketch {
  const Dims* extent = nullptr;
  Range part;
  std::vector<OperandRef> sources;
  std::vector<OperandRef> destinations;
  DType from = DType::kUInt8;
  DType to = DType::kUInt8;
  Reduction reduction = Reduction::kSum;
  const Fill* fill = nullptr;
};

/// Gathers small ops that differ only by an even step in each address, such as those that pack
/// one piece for each of many peers, into one op with a dimension more.
class OpSeries {
 public:
  /// What `op` points to must not change until the next `flush`.
  void add(const OpSketch& op, std::vector<BoxOp>& out);
  /// Appends the ops gathered so far to the `out` that they came with.
  void flush();

 private:
  bool continues(const OpSketch& op);

  OpSketch first_;
  std::vector<BoxOp>* out_ = nullptr;
  std::int64_t count_ = 0;
  Dims steps_;  // By operand.
};

}  // namespace shardmesh

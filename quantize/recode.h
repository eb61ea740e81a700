#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "shardmesh/quantize/conversion_plan.h"

namespace shardmesh::quantize {

/// What one quantised tensor gives to another.
struct CodedShare {
  Coded from;
  Regions regions;  ///< From its values to the destination's.
};

/// The copies that move codes and their scales unchanged. Throws InvalidArgument, naming
/// `operation`, unless the formats agree and every block written lies within one block read.
std::vector<Shipment> plan_recoding(std::string_view operation, std::span<const Operand> operands,
                                    std::span<const CodedShare> shares, const Coded& to);

}  // namespace shardmesh::quantize

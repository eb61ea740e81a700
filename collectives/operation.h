#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace shardmesh {

/// Something that several processes must all call, in the same order.
struct Operation {
  std::uint64_t fingerprint = 0;
  std::vector<std::int32_t> members;  ///< Processes, ascending.
  std::string description;
  /// Of its tensors, if they have any, for the error when ranks differ in them.
  std::shared_ptr<const std::vector<std::string>> names;
};

using OperationPtr = std::shared_ptr<const Operation>;

}  // namespace shardmesh

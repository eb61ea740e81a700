#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "shardmesh/core/error.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// A fault in some tensors of a batch. A caller that has names for them can add those.
class BatchError : public InvalidArgument {
 public:
  BatchError(const std::string& message, std::vector<std::size_t> tensors)
      : InvalidArgument(message), tensors_(std::move(tensors)) {}

  /// Their indices, in the order of the message.
  const std::vector<std::size_t>& tensors() const { return tensors_; }

 private:
  std::vector<std::size_t> tensors_;
};

/// Runs `work`, which concerns tensor `index` of `count`, and says so in an InvalidArgument.
template <class Work>
void for_tensor(std::size_t index, std::size_t count, Work work) {
  try {
    work();
  } catch (const InvalidArgument& error) {
    if (count == 1) throw;
    throw BatchError(error.what() + (" (tensor " + std::to_string(index) + " of the batch)"),
                     {index});
  }
}

}  // namespace shardmesh
#pragma GCC visibility pop

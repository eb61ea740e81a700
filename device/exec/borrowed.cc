#include "shardmesh/device/exec/borrowed.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh {

void check_borrowed(const Executable& executable, std::span<const Request> requests) {
  for (std::size_t t = 0; t < requests.size(); ++t) {
    for (const DTensor* tensor : {requests[t].source, requests[t].out}) {
      if (tensor == nullptr) continue;
      for (const DTensor::Storage& storage : tensor->storage()) {
        if (storage.buffer->tether().holds()) continue;
        const auto& names = executable.names();
        const std::string reason =
            fmt::format("the {} of {} has been freed or moved by its owner",
                        tensor == requests[t].source ? "source" : "destination",
                        names && t < names->size() ? (*names)[t]
                        : requests.size() > 1      ? fmt::format("tensor {}", t)
                                                   : "the tensor");
        if (Communicator* peers = executable.communicator()) {
          peers->decline(*executable.operation(), reason);
        }
        fail("{}: {}; {}", executable.name(), reason, Buffer::kBorrowAgain);
      }
    }
  }
}

}  // namespace shardmesh

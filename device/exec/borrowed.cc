#include "shardmesh/device/exec/borrowed.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/runtime/buffer.h"

namespace shardmesh {

namespace {

bool is_in_place(const DTensor& tensor) {
  return std::ranges::all_of(tensor.storage(),
                             [](const auto& s) { return s.buffer->tether().holds(); });
}

}  // namespace

void check_borrowed(const Executable& executable, std::span<const Request> requests) {
  for (std::size_t t = 0; t < requests.size(); ++t) {
    for (const End* end : {&requests[t].source, &requests[t].out}) {
      if (!std::ranges::all_of(end->tensors, is_in_place)) {
        const auto& names = executable.names();
        const std::string reason =
            fmt::format("the {} of {} has been freed or moved by its owner",
                        end == &requests[t].source ? "source" : "destination",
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

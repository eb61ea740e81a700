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
  check_borrowed(executable.name(), executable.names().get(), &executable, requests);
}

void check_borrowed(std::string_view operation, const std::vector<std::string>* names,
                    const Executable* first, std::span<const Request> requests) {
  for (std::size_t t = 0; t < requests.size(); ++t) {
    for (const End* end : {&requests[t].source, &requests[t].out}) {
      bool in_place = true;
      end->for_each_stored(
          [&](const DTensor& tensor) { in_place = in_place && is_in_place(tensor); });
      if (!in_place) {
        const std::string reason =
            fmt::format("the {} of {} has been freed or moved by its owner",
                        end == &requests[t].source ? "source" : "destination",
                        names != nullptr && t < names->size() ? (*names)[t]
                        : requests.size() > 1                 ? fmt::format("tensor {}", t)
                                                              : "the tensor");
        if (Communicator* peers = first != nullptr ? first->communicator() : nullptr) {
          peers->decline(*first->operation(), reason);
        }
        fail("{}: {}; {}", operation, reason, Buffer::kBorrowAgain);
      }
    }
  }
}

}  // namespace shardmesh

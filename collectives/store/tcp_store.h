#pragma once

#include <memory>
#include <string>

#include "shardmesh/collectives/store.h"
#include "shardmesh/core/error.h"

namespace shardmesh {

/// A store that has gone for good.
class StoreClosed : public CommunicationError {
 public:
  using CommunicationError::CommunicationError;
};

/// A connection of the library's own to the server of a torch.distributed TCPStore. PyTorch's
/// client can be reached only through Python, and so not while a thread holds the GIL. Its keys are
/// those of that client, after `prefix`. Throws StoreClosed.
std::shared_ptr<Store> connect_to_tcp_store(const std::string& host, int port,
                                            const std::string& prefix);

}  // namespace shardmesh

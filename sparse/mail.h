#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "shardmesh/device/device.h"

namespace shardmesh {

/// Messages between processes, whose sizes only their senders know.
struct Mail {
  std::vector<std::byte> bytes;  ///< End to end, in the order of the members.
  Dims sizes;                    ///< By member.
};

/// Every one of `members`, which are sorted processes, sends its part of `outgoing` to each, and
/// gets theirs. The bytes leave from `carrier`, so that a GPU's go through NCCL. The members must
/// agree on `label`.
Mail exchange_mail(std::string_view operation, const std::vector<std::int32_t>& members,
                   const Mail& outgoing, Memory carrier, std::uint64_t label, Device& device);

}  // namespace shardmesh

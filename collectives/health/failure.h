#pragma once

#include <cstdint>
#include <string>

#include "shardmesh/plan/placement.h"

namespace shardmesh {

/// "rank 2", or "rank 2 of job 'trainer'" where several jobs have joined.
std::string rank_name(const Topology& topology, std::int32_t process);

/// Why a communicator can no longer be used.
struct Failure {
  enum class Kind : std::uint8_t { kOther, kTimeout, kDisagreement };

  Kind kind = Kind::kOther;
  std::string message;  ///< Reads the same on every rank.

  [[noreturn]] void raise() const;
};

/// "rank 2 has been silent for 3.0 s (killed, frozen or cut off)".
std::string describe_silence(const Topology& topology, std::int32_t process, double seconds);

}  // namespace shardmesh

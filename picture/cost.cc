#include "shardmesh/picture/cost.h"

#include <algorithm>
#include <map>

#include "shardmesh/core/fail.h"
#include "shardmesh/picture/census.h"

namespace shardmesh {
namespace {

/// Both lists ascend.
std::int64_t overlap(const std::vector<Range>& a, const std::vector<Range>& b) {
  std::int64_t total = 0;
  for (auto i = a.begin(), j = b.begin(); i != a.end() && j != b.end();) {
    total += std::max<std::int64_t>(intersect(*i, *j).size(), 0);
    ++(i->stop < j->stop ? i : j);
  }
  return total;
}

}  // namespace

std::optional<Dims> least_bytes_received(const Move& move) {
  if (!move.from.layout.partial().axes.empty() || !move.to.layout.partial().axes.empty()) {
    return std::nullopt;
  }
  Dims bound = shard_sizes(move.to.layout, move.shape);
  for (std::int64_t p = 0; p < std::ssize(bound); ++p) {
    if (const std::optional<std::int64_t> source = move.from.placement.find(move.to.placement[p])) {
      const ShardRanges held = move.from.layout.shard_ranges(move.shape, *source);
      const ShardRanges needed = move.to.layout.shard_ranges(move.shape, p);
      std::int64_t kept = 1;
      for (std::size_t d = 0; d < held.size(); ++d) kept *= overlap(held[d], needed[d]);
      bound[p] -= kept;
    }
    bound[p] *= size_of(move.wire_dtype());
  }
  return bound;
}

std::int64_t most_resident_bytes(const Move& move) {
  std::map<Slot, std::int64_t> resident;
  std::int64_t most = 0;
  for (const Side* side : {&move.from, &move.to}) {
    const Dims sizes = shard_sizes(side->layout, move.shape);
    for (std::int64_t p = 0; p < std::ssize(sizes); ++p) {
      most = std::max(most, resident[side->placement[p]] += sizes[p] * size_of(side->dtype));
    }
  }
  return most;
}

TimeEstimate estimate_time(const Traffic& traffic, const LinkSpeeds& speeds) {
  if (speeds.device <= 0 || speeds.host <= 0) {
    fail("estimate_time: the speeds are {} and {}; both must be above 0", speeds.device,
         speeds.host);
  }
  std::int64_t device = 0;
  for (const Dims* bytes : {&traffic.bytes_sent, &traffic.bytes_received}) {
    for (const std::int64_t count : *bytes) device = std::max(device, count);
  }
  std::map<std::int32_t, std::int64_t> leaving;
  std::map<std::int32_t, std::int64_t> entering;
  std::int64_t host = 0;
  for (const auto& [hosts, bytes] : traffic.by_hosts) {
    if (hosts.first == hosts.second) continue;
    host = std::max({host, leaving[hosts.first] += bytes, entering[hosts.second] += bytes});
  }
  return {static_cast<double>(device) / static_cast<double>(speeds.device),
          static_cast<double>(host) / static_cast<double>(speeds.host)};
}

}  // namespace shardmesh

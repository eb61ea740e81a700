#include "shardmesh/plan/traffic.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/plan/router.h"

namespace shardmesh {
namespace {

class Counter {
 public:
  explicit Counter(const Move& move) : move_(move), router_(move) {
    traffic_.bytes_sent.resize(move.from.placement.size());
    traffic_.bytes_received.resize(move.to.placement.size());
  }

  Traffic count() && {
    if (move_.fills()) return std::move(traffic_);
    for_all_cells(move_, router_.tilings(), [&](const Cell& cell) {
      router_.num_operands() == 1 ? copy(cell) : reduce(cell);
    });
    return std::move(traffic_);
  }

 private:
  void add(std::int64_t sender, std::int32_t from_host, const Member& needer, std::int64_t bytes) {
    const std::int32_t host = needer.slot.host;
    if (__builtin_add_overflow(total_, bytes, &total_)) {
      fail("plan: the traffic of {} overflows 64 bits; check the shape", move_.summary());
    }
    traffic_.bytes_sent[sender] += bytes;
    traffic_.bytes_received[needer.position] += bytes;
    (from_host == host ? traffic_.bytes_inside_hosts : traffic_.bytes_between_hosts) += bytes;
    traffic_.by_hosts[{from_host, host}] += bytes;
  }

  /// The host from which a needer itself gets the bytes.
  static std::int32_t last_hop(const Feed& feed, const Member& needer) {
    return feed.entry == &needer ? feed.origin->slot.host : needer.slot.host;
  }

  void copy(const Cell& cell) {
    const Holders& holders = router_.holders(cell, 0);
    const Members needers = router_.needers(cell);
    const std::int64_t bytes = cell.num_elements() * size_of(move_.wire_dtype());
    for (const Member& needer : needers) {
      const Feed feed = router_.feed(cell, holders, needers, needer);
      if (feed.origin->slot != needer.slot) {
        add(feed.origin->position, last_hop(feed, needer), needer, bytes);
      }
    }
  }

  void reduce(const Cell& cell) {
    const Members needers = router_.needers(cell);
    for (const Member& owner : needers) {
      const std::int64_t elements = Router::slice(cell, needers, {&owner, 1}).size();
      if (elements == 0) continue;
      std::optional<std::int64_t> sender = move_.from.placement.find(owner.slot);
      for (std::int64_t operand = 0; operand < router_.num_operands(); ++operand) {
        const Member& origin = router_.nearest(router_.holders(cell, operand), needers, owner);
        if (!sender) sender = origin.position;
        if (origin.slot != owner.slot) {
          add(origin.position, origin.slot.host, owner, elements * size_of(move_.from.dtype));
        }
      }
      const Holders holders{{owner}};
      for (const Member& needer : needers) {
        if (&needer == &owner) continue;
        add(sender.value_or(0), last_hop(router_.feed(cell, holders, needers, needer), needer),
            needer, elements * size_of(move_.to.dtype));
      }
    }
  }

  const Move& move_;
  Router router_;
  Traffic traffic_;
  std::int64_t total_ = 0;
};

}  // namespace

Traffic count_traffic(const Move& move) { return Counter(move).count(); }

}  // namespace shardmesh

#include "shardmesh/checkpoint/load/together.h"

#include <algorithm>

#include "shardmesh/checkpoint/calls.pb.h"
#include "shardmesh/checkpoint/load/destinations.h"
#include "shardmesh/checkpoint/load/loader.h"
#include "shardmesh/checkpoint/load/relay.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/progress.h"
#include "shardmesh/checkpoint/scales.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

/// A caller that asks for both widened codes and their scales would apply those again.
std::vector<Order> orders_for(const Catalog& catalog, const NamedViews& outs) {
  std::vector<Order> orders;
  for (const auto& [name, out] : outs) {
    const Reading& reading =
        orders.emplace_back(Order{reading_as(kLoad, catalog, name, out.dtype()), out}).reading;
    if (!reading.scaling) continue;
    for (const StoredTensor* scale : scales_of(catalog, *reading.stored)) {
      if (!outs.contains(scale->name)) continue;
      fail(
          "{} is dequantised when it is read as {}, so {} no longer applies to it; leave that out, "
          "or keep the codes' dtype",
          subject(name), shardmesh::name(out.dtype()), quote(scale->name));
    }
  }
  return orders;
}

/// The relays that all of their processes propose, and the first member's identity.
calls::Proposal settle(const std::vector<std::string>& all) {
  calls::Proposal settled;
  std::map<std::uint64_t, std::uint32_t> votes;
  for (const std::string& bytes : all) {
    calls::Proposal proposal;
    proposal.ParseFromString(bytes);
    if (&bytes == all.data()) settled.set_identity(proposal.identity());
    for (const calls::Proposal::Relay& relay : proposal.relays()) {
      if (++votes[relay.fingerprint()] == relay.processes()) *settled.add_relays() = relay;
    }
  }
  return settled;
}

void read(const Session& session, const Catalog& catalog, const std::vector<Order>& orders,
          const Streams& streams, const Advance& advance) {
  std::vector<DTensor> tensors;
  for (const Order& order : orders)
    tensors.insert(tensors.end(), order.out.tensors().begin(), order.out.tensors().end());
  const Queues queues = queues_for(kLoad, tensors, streams, Access::kWrite);
  Loader loader(session, catalog, queues, advance);
  for (const auto& [reading, out] : orders) {
    if (Loader::bytes_of(out) == 0) continue;
    const auto scales =
        reading.scaling ? std::make_shared<const Scales>(catalog, *reading.stored, *reading.scaling)
                        : nullptr;
    loader.add(scales ? scales->values() : *reading.stored, out, scales);
  }
  loader.finish();
}

}  // namespace

void read_together(Team& team, const Catalog& catalog, const CheckpointOptions& options,
                   const std::function<NamedViews()>& prepare) {
  std::vector<Order> orders;
  std::map<std::uint64_t, Relay> relays;
  calls::Proposal settled;
  settled.ParseFromString(team.consult(
      [&] {
        orders = orders_for(catalog, prepare());
        relays = take_relays(team.session(), catalog, orders);
        calls::Proposal proposal;
        proposal.set_identity(catalog.identity);
        for (const auto& [fingerprint, relay] : relays) {
          calls::Proposal::Relay& entry = *proposal.add_relays();
          entry.set_fingerprint(fingerprint);
          entry.set_processes(relay.num_processes());
          entry.set_rounds(relay.num_rounds());
        }
        return proposal.SerializeAsString();
      },
      [](const std::vector<std::string>& all) { return settle(all).SerializeAsString(); }));

  // Every member takes part in every round, so that an error reaches those who would wait for it.
  std::size_t rounds = 1;
  std::vector<Relay> agreed;
  std::int64_t total = 0;
  for (const calls::Proposal::Relay& entry : settled.relays()) {
    rounds = std::max<std::size_t>(rounds, entry.rounds());
    if (auto own = relays.extract(entry.fingerprint()))
      total += agreed.emplace_back(std::move(own.mapped())).own_bytes();
  }
  for (const auto& entry : relays)
    orders.insert(orders.end(), entry.second.orders().begin(), entry.second.orders().end());
  for (const Order& order : orders) total += Loader::bytes_of(order.out);

  std::optional<Progress> progress;
  std::optional<Device> device;  // Its memory and its plans are of no use after this load.
  if (!agreed.empty()) device.emplace(DeviceOptions{.max_cached_plans = 1});
  for (std::size_t round = 0; round < rounds; ++round) {
    team.gather([&] {
      if (settled.identity() != catalog.identity) {
        fail<CheckpointError>(
            "{} is not the checkpoint that the first rank sees; give all the same",
            quote_path(catalog.folder));
      }
      if (!progress) progress.emplace("Loading", total, options, team.is_leader());
      for (Relay& relay : agreed) relay.begin_round(round, *device, options.streams, orders);
      read(team.session(), catalog, std::exchange(orders, {}), options.streams, [&](auto bytes) {
        progress->advance(bytes);
        team.keep_alive();
      });
      return "";
    });
    for (Relay& relay : agreed) relay.end_round(*device, options.streams);
  }
  if (!agreed.empty()) team.session().synchronize();
}

}  // namespace shardmesh::checkpoint

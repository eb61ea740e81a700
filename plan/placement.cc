#include "shardmesh/plan/placement.h"

#include <algorithm>
#include <tuple>

#include <functional>
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/mesh/device_name.h"

namespace shardmesh {
namespace {

/// Resolves the positions of one mesh.
class Binder {
 public:
  Binder(const Mesh& mesh, const Topology& topology) : mesh_(mesh), topology_(topology) {
    for (std::int32_t p = 0; p < std::ssize(topology.clients); ++p) {
      if (topology.clients[p].task == 0) job_starts_.push_back(p);
    }
    std::vector<std::int64_t> local = mesh.local_positions();
    std::sort(local.begin(), local.end());
    local_ = std::move(local);
  }

  Slot slot(std::int64_t position) const {
    const std::string_view text = mesh_.device_at(position);
    if (text.empty()) return unnamed(position);
    const DeviceName name = DeviceName::parse(text);
    const bool listed = std::binary_search(local_.begin(), local_.end(), position);
    if (mesh_.is_single_device()) {
      // A single device is always "local" to the mesh, so in a job only its name can place it.
      const bool placed = topology_.clients.size() > 1 && name.task && name.job != "localhost";
      return make(placed ? process_of(name.job, *name.task) : topology_.self, name);
    }
    if (listed) return make(topology_.self, name);
    const std::int32_t task = name.task.value_or(0);
    const std::int32_t process = process_of(name.job, task);
    if (process == topology_.self) {
      fail(
          "Mesh: {} belongs to this process, but mesh {} does not list it as local; make the "
          "mesh in the process that uses it",
          quote(text), mesh_.summary());
    }
    return make(process, name);
  }

 private:
  /// A number above those of all real processes.
  static std::int32_t stranger(std::string_view job, std::int64_t task) {
    const auto bucket = static_cast<std::int64_t>(Hasher().add_text(job).value() % 2000 + 1);
    return static_cast<std::int32_t>(bucket * limits::kDevices + task % limits::kDevices);
  }

  std::int32_t process_of(std::string_view job, std::int64_t task) const {
    const auto& clients = topology_.clients;
    if (clients.size() == 1 || task < 0) return stranger(job, std::abs(task));
    for (const std::int32_t start : job_starts_) {
      // With one job, any name means that job.
      if (job_starts_.size() > 1 && clients[start].job != job) continue;
      if (start + task < std::ssize(clients) && clients[start + task].task == task) {
        return static_cast<std::int32_t>(start + task);
      }
    }
    return stranger(job, task);
  }

  Slot unnamed(std::int64_t position) const {
    const std::int64_t share = std::ssize(local_);
    if (share == 0 || local_.front() % share != 0 || local_.back() - local_.front() >= share) {
      const auto index = static_cast<std::int32_t>(mesh_.id_at(position) % INT32_MAX);
      return make(stranger("", 0), {.type = mesh_.device_type(), .index = index});
    }
    const DeviceName twin = DeviceName::parse(mesh_.device_at(local_[position % share]));
    const Client& self = topology_.clients[topology_.self];
    const bool lone = topology_.clients.size() == 1;
    const std::int64_t own_task = lone ? local_.front() / share : self.task;
    return make(process_of(self.job, own_task + position / share - local_.front() / share), twin);
  }

  Slot make(std::int32_t process, const DeviceName& name) const {
    Slot slot{.host = topology_.knows(process) ? topology_.clients[process].host : process,
              .rank = {.process = process},
              .index = name.index};
    if (!name.type.empty() && !name.has_type("CPU")) {
      slot.rank.kind = DeviceKind::kGpu;
      slot.rank.unit = topology_.gpu_ranks > 0 ? name.index % topology_.gpu_ranks : name.index;
    }
    return slot;
  }

  const Mesh& mesh_;
  const Topology& topology_;
  std::vector<std::int32_t> job_starts_;
  std::vector<std::int64_t> local_;
};

/// The present positions, in the order of `key(slot)`; equal ones stay ascending.
template <class Key = std::identity>
std::vector<std::int32_t> sorted_positions(const std::vector<Slot>& slots, Key key = {}) {
  std::vector<std::int32_t> order;
  for (std::int32_t p = 0; p < std::ssize(slots); ++p) {
    if (slots[p].present()) order.push_back(p);
  }
  const auto less = [&](std::int32_t a, std::int32_t b) { return key(slots[a]) < key(slots[b]); };
  if (!std::is_sorted(order.begin(), order.end(), less)) {
    std::stable_sort(order.begin(), order.end(), less);
  }
  return order;
}

}  // namespace

int Topology::size_of(std::string_view job) const {
  return static_cast<int>(std::ranges::count(clients, job, &Client::job));
}

Placement::Placement(std::vector<Slot> slots) {
  Data data;
  data.by_slot = sorted_positions(slots);
  data.by_rank = sorted_positions(slots, std::mem_fn(&Slot::rank));
  const Slot* previous = nullptr;
  std::int64_t positions = 0;
  std::int64_t ranks = 0;
  for (const std::int32_t position : data.by_slot) {
    const Slot& slot = slots[position];
    if (previous == nullptr || previous->host != slot.host) {
      ++data.num_hosts;
      ranks = 0;
    }
    if (previous == nullptr || previous->rank != slot.rank) {
      data.ranks.push_back(slot.rank);
      data.most_ranks_per_host = std::max(data.most_ranks_per_host, ++ranks);
      positions = 0;
    }
    data.most_positions_per_rank = std::max(data.most_positions_per_rank, ++positions);
    previous = &slot;
  }
  Hasher hasher;
  for (const Slot& s : slots) {
    hasher.add(s.host).add(s.rank.process).add(s.rank.kind).add(s.rank.unit).add(s.index);
  }
  data.hash = hasher.value();
  data.slots = std::move(slots);
  data_ = std::make_shared<const Data>(std::move(data));
}

Placement Placement::bind(const Mesh& mesh, const Topology& topology) {
  const Binder binder(mesh, topology);
  std::vector<Slot> slots;
  for (std::int64_t p = 0; p < mesh.num_positions(); ++p) slots.push_back(binder.slot(p));
  const std::vector<std::int32_t> order = sorted_positions(slots);
  for (std::size_t i = 1; i < order.size(); ++i) {
    const Slot& before = slots[order[i - 1]];
    Slot& slot = slots[order[i]];
    if (slot.rank == before.rank && slot.index == before.index) slot.copy = before.copy + 1;
  }
  return Placement(std::move(slots));
}

std::optional<std::int64_t> Placement::find(const Slot& slot) const {
  const auto& order = data_->by_slot;
  const auto found = std::partition_point(order.begin(), order.end(),
                                          [&](std::int32_t p) { return slots()[p] < slot; });
  if (found == order.end() || slots()[*found] != slot) return std::nullopt;
  return *found;
}

std::vector<std::int64_t> Placement::positions_in(const Rank& rank) const {
  const auto rank_at = [&](std::int32_t position) { return slots()[position].rank; };
  const auto first = std::ranges::lower_bound(data_->by_rank, rank, {}, rank_at);
  return {first, std::ranges::upper_bound(data_->by_rank, rank, {}, rank_at)};
}

Placement Placement::only_process(std::int32_t process) const {
  std::vector<Slot> kept = slots();
  for (Slot& slot : kept) {
    if (slot.rank.process != process) slot.host = -1;
  }
  return Placement(std::move(kept));
}

std::pair<Placement, Placement> spread_over_hosts(const Placement& from, const Placement& to,
                                                  const std::vector<std::int32_t>& hosts) {
  std::pair spread(from, to);
  spread_over_hosts({&spread.first, &spread.second}, hosts);
  return spread;
}

void spread_over_hosts(const std::vector<Placement*>& placements,
                       const std::vector<std::int32_t>& hosts) {
  // By name: the rank's unit only repeats the index.
  const auto key = [](const Slot& s) { return std::tuple(s.rank.process, s.rank.kind, s.index); };
  std::vector<decltype(key(Slot{}))> devices;
  for (const Placement* placement : placements) {
    for (const Slot& slot : placement->slots()) devices.push_back(key(slot));
  }
  std::sort(devices.begin(), devices.end());
  devices.erase(std::unique(devices.begin(), devices.end()), devices.end());
  if (hosts.empty() || devices.size() % hosts.size() != 0 ||
      *std::min_element(hosts.begin(), hosts.end()) < 0) {
    fail(
        "plan: the meshes have {} devices in all, which {} hosts cannot share equally; give a "
        "count that divides it, or a host for each device",
        devices.size(), hosts.size());
  }
  for (Placement* placement : placements) {
    std::vector<Slot> slots = placement->slots();
    for (Slot& slot : slots) {
      const auto n = std::lower_bound(devices.begin(), devices.end(), key(slot)) - devices.begin();
      slot.host = hosts[n / (devices.size() / hosts.size())];
      slot.rank = {static_cast<std::int32_t>(n), slot.rank.kind, 0};
    }
    *placement = Placement(std::move(slots));
  }
}

}  // namespace shardmesh

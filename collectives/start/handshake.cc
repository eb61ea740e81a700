#include "shardmesh/collectives/start/handshake.h"

#include <algorithm>
#include <random>
#include <thread>

#include "shardmesh/collectives/health/monitor.h"
#include "shardmesh/collectives/status.pb.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/wait.h"

namespace shardmesh {
namespace {

using proto::Hello;

std::string describe_world(const Topology& topology) {
  std::vector<std::string> jobs;
  const std::vector<Client>& clients = topology.clients;
  for (std::size_t p = 0; p < clients.size(); ++p) {
    if (p + 1 == clients.size() || clients[p + 1].task == 0) {
      jobs.push_back(fmt::format("{} ranks of '{}'", clients[p].task + 1, clients[p].job));
    }
  }
  return fmt::format("{} on shardmesh {}", fmt::join(jobs, " and "), SHARDMESH_VERSION);
}

Hello make_hello(const Topology& topology, const Introduction& self) {
  std::random_device random;
  Hello hello;
  hello.set_nonce(std::uint64_t{random()} << 32U | random());
  hello.set_world(describe_world(topology));
  hello.set_host(self.host);
  hello.set_has_mpi(self.has_mpi);
  hello.set_has_gloo(self.has_gloo);
  hello.set_nccl_id(self.nccl_id);
  hello.set_nccl_host(self.nccl_host);
  for (const Introduction::Gpu& gpu : self.gpus) {
    hello.add_gpu_uuids(gpu.uuid);
    hello.add_gpu_reaches(gpu.reach);
  }
  if (self.wanted_gpu) hello.set_wanted_gpu(*self.wanted_gpu);
  if (self.local_rank) hello.set_local_rank(*self.local_rank);
  const Whereabouts& at = self.whereabouts;
  hello.set_obstacle(at.obstacle);
  hello.set_kernel(at.kernel);
  hello.set_user(at.user);
  hello.set_container(at.container);
  hello.set_gpu_container(at.gpu_container);
  hello.set_socket(at.socket);
  hello.set_probe(at.probe);
  return hello;
}

Introduction introduction_in(const Hello& hello) {
  Introduction member{
      .host = hello.host(),
      .whereabouts = {hello.obstacle(), hello.kernel(), hello.user(), hello.container(),
                      hello.gpu_container(), hello.socket(), hello.probe()},
      .has_mpi = hello.has_mpi(),
      .has_gloo = hello.has_gloo(),
      .nccl_host = hello.nccl_host(),
      .nccl_id = hello.nccl_id()};
  for (int g = 0; g < std::min(hello.gpu_uuids_size(), hello.gpu_reaches_size()); ++g) {
    member.gpus.push_back({hello.gpu_uuids(g), hello.gpu_reaches(g)});
  }
  if (hello.has_wanted_gpu()) member.wanted_gpu = hello.wanted_gpu();
  if (hello.has_local_rank()) member.local_rank = hello.local_rank();
  return member;
}

std::uint64_t digest_of(const std::vector<Hello>& hellos) {
  Hasher hasher;
  for (const Hello& hello : hellos) hasher.add(hello.nonce());
  return hasher.value();
}

Meeting conclude(const Topology& topology, const std::vector<Hello>& hellos) {
  Meeting meeting{digest_of(hellos), {}};
  for (std::int32_t p = 0; p < std::ssize(hellos); ++p) {
    const Hello& hello = hellos[p];
    if (hello.world() != hellos[topology.self].world()) {
      fail<Disagreement>("initialize: {} expects {}, but {} expects {}; launch them alike",
                         rank_name(topology, topology.self), hellos[topology.self].world(),
                         rank_name(topology, p), hello.world().empty() ? "nothing" : hello.world());
    }
    meeting.members.push_back(introduction_in(hello));
  }
  return meeting;
}

[[noreturn]] void time_out(const Topology& topology, const std::vector<Hello>& hellos,
                           double timeout) {
  constexpr std::size_t kShown = 8;
  const Hello& mine = hellos[topology.self];
  std::vector<std::string> missing;
  for (std::int32_t p = 0; p < std::ssize(hellos) && missing.size() < kShown; ++p) {
    if (hellos[p].digest() == mine.digest()) continue;
    const bool other_world = hellos[p].nonce() != 0 && hellos[p].world() != mine.world();
    missing.push_back(
        rank_name(topology, p) +
        (other_world ? fmt::format(" (last seen expecting {})", hellos[p].world()) : ""));
  }
  fail<Timeout>(
      "initialize: {} never arrived in {:g} s, out of {}; check that every rank was "
      "launched (with srun, under Slurm), calls initialize, and shares the same store",
      fmt::join(missing, ", "), timeout, mine.world());
}

}  // namespace

Meeting meet(Store& store, const Topology& topology, const Introduction& self, double timeout) {
  const auto key = [](std::size_t process) { return fmt::format("hello.{}", process); };
  std::vector<Hello> hellos(topology.clients.size());
  Hello mine = make_hello(topology, self);
  store.set(key(topology.self), mine.SerializeAsString());
  const Clock::time_point start = Clock::now();
  wait_until([&] {
    for (std::size_t p = 0; p < hellos.size(); ++p) {
      if (!hellos[p].ParseFromString(store.get(key(p)).value_or(""))) hellos[p].Clear();
    }
    if (hellos[topology.self].nonce() != mine.nonce()) {
      fail(
          "initialize: another process also claims to be {}; give each its own rank, and each "
          "running job its own directory",
          rank_name(topology, topology.self));
    }
    if (const std::uint64_t digest = digest_of(hellos); digest != mine.digest()) {
      mine.set_digest(digest);
      store.set(key(topology.self), mine.SerializeAsString());
      hellos[topology.self] = mine;
    }
    const auto agrees = [&](const Hello& hello) { return hello.digest() == mine.digest(); };
    if (std::all_of(hellos.begin(), hellos.end(), agrees)) return true;
    const std::chrono::duration<double> waited = Clock::now() - start;
    if (waited.count() > timeout) time_out(topology, hellos, timeout);
    std::this_thread::sleep_for(std::min(waited / 20, std::chrono::duration<double>(0.05)));
    return false;
  });
  return conclude(topology, hellos);
}

Meeting meet(const std::function<std::vector<std::string>(const std::string&)>& all_gather,
             const Topology& topology, const Introduction& self) {
  const Hello mine = make_hello(topology, self);
  const std::vector<std::string> gathered = all_gather(mine.SerializeAsString());
  std::vector<Hello> hellos(gathered.size());
  for (std::size_t p = 0; p < hellos.size(); ++p) {
    if (!hellos[p].ParseFromString(gathered[p])) hellos[p].Clear();
  }
  if (hellos.size() != topology.clients.size() || hellos[topology.self].nonce() != mine.nonce()) {
    fail(
        "initialize: all_gather gave {} values, and this process's is not number {} of {}; it "
        "must return every rank's bytes in rank order",
        hellos.size(), topology.self, topology.clients.size());
  }
  return conclude(topology, hellos);
}

}  // namespace shardmesh

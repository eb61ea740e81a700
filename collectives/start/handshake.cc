#include "shardmesh/collectives/start/handshake.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <thread>

#include "shardmesh/collectives/health/failure.h"
#include "shardmesh/collectives/status.pb.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/version.h"
#include "shardmesh/core/wait.h"

namespace shardmesh {
namespace {

using proto::Hello;
using proto::Page;
using proto::Roll;

std::string describe_world(const Topology& topology) {
  std::vector<std::string> jobs;
  const std::vector<Client>& clients = topology.clients;
  for (std::size_t p = 0; p < clients.size(); ++p) {
    if (p + 1 == clients.size() || clients[p + 1].task == 0) {
      jobs.push_back(fmt::format("{} ranks of '{}'", clients[p].task + 1, clients[p].job));
    }
  }
  return fmt::format("{} on shardmesh {}", fmt::join(jobs, " and "), version());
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
  const Locality& at = self.locality;
  hello.set_obstacle(at.obstacle);
  hello.set_kernel(at.kernel);
  hello.set_user(at.user);
  hello.set_container(at.container);
  hello.set_gpu_container(at.gpu_container);
  hello.set_socket(at.socket);
  hello.set_probe(at.probe);
  hello.set_pid(at.pid);
  return hello;
}

Introduction introduction_in(const Hello& hello) {
  Introduction member{
      .host = hello.host(),
      .locality = {hello.obstacle(), hello.kernel(), hello.user(), hello.container(),
                   hello.gpu_container(), hello.socket(), hello.probe(), hello.pid()},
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

/// One process's part in a meeting through a store.
class Attendance {
 public:
  Attendance(Store& store, const Topology& topology, const Introduction& self, double timeout,
             const std::atomic<bool>& given_up)
      : store_(store),
        topology_(topology),
        timeout_(timeout),
        given_up_(given_up),
        mine_(make_hello(topology, self)) {}

  std::int64_t requests() const { return requests_; }

  std::vector<Hello> call_roll() {
    std::vector<Hello> hellos(topology_.clients.size());
    hellos[0] = mine_;
    std::vector<std::int32_t> missing(hellos.size() - 1);
    std::iota(missing.begin(), missing.end(), 1);
    Roll roll;
    roll.set_nonce(mine_.nonce());
    roll.set_world(mine_.world());
    store().set(kRollKey, roll.SerializeAsString());
    for (double posted_at = 0; !missing.empty();) {
      std::erase_if(missing, [&](std::int32_t p) {
        hellos[p] = read<Hello>(hello_key(p));
        return hellos[p].answers() == mine_.nonce();
      });
      if (read<Roll>(kRollKey).nonce() != mine_.nonce()) refuse_twin();
      if (missing.empty()) break;
      roll.set_missing(name_missing(missing, hellos));
      if (const double now = pause(roll.missing()); now - posted_at > std::min(timeout_ / 8, 1.0)) {
        posted_at = now;
        roll.set_beat(roll.beat() + 1);
        store().set(kRollKey, roll.SerializeAsString());
      }
    }
    for (auto next = hellos.begin(); next != hellos.end(); roll.set_pages(roll.pages() + 1)) {
      const auto end = next + std::min(kHellosInPage, hellos.end() - next);
      Page page;
      page.mutable_hellos()->Add(std::exchange(next, end), end);
      store().set(page_key(roll.pages()), page.SerializeAsString());
    }
    store().set(kRollKey, roll.SerializeAsString());
    return hellos;
  }

  std::vector<Hello> answer_roll() {
    const std::string key = hello_key(topology_.self);
    const auto say_hello = [&] { store().set_for(key, mine_.SerializeAsString(), std::array{0}); };
    say_hello();
    std::optional<Roll> first;
    while (true) {
      const auto roll = read<Roll>(kRollKey);
      if (!first) first = roll;
      if (std::vector<Hello> hellos = read_pages(roll); !hellos.empty()) return hellos;
      if (read<Hello>(key).nonce() != mine_.nonce()) refuse_twin();
      if (roll.pages() == 0 && roll.nonce() != mine_.answers()) {
        mine_.set_answers(roll.nonce());
        say_hello();
      }
      const bool is_live = roll.nonce() != first->nonce() || roll.beat() != first->beat();
      pause(is_live && roll.world() == mine_.world() && !roll.missing().empty()
                ? roll.missing()
                : name_with_world(0, roll.world()));
    }
  }

 private:
  static constexpr const char* kRollKey = "roll";
  /// PyTorch's TCP store takes values of at most 8 MiB.
  static constexpr std::ptrdiff_t kHellosInPage = 2048;

  Store& store() {
    ++requests_;
    return store_;
  }
  static std::string hello_key(std::int32_t process) { return fmt::format("hello.{}", process); }
  static std::string page_key(int page) { return fmt::format("page.{}", page); }

  template <class Message>
  Message read(const std::string& key) {
    Message message;
    if (!message.ParseFromString(store().get(key).value_or(""))) message.Clear();
    return message;
  }

  /// Empty unless they have this process's present hello.
  std::vector<Hello> read_pages(const Roll& roll) {
    std::vector<Hello> hellos;
    for (int p = 0; p < roll.pages() && roll.nonce() == mine_.answers(); ++p) {
      const auto page = read<Page>(page_key(p));
      hellos.insert(hellos.end(), page.hellos().begin(), page.hellos().end());
    }
    const bool has_mine =
        topology_.self < std::ssize(hellos) && hellos[topology_.self].nonce() == mine_.nonce();
    return has_mine ? hellos : std::vector<Hello>();
  }

  std::string name_with_world(std::int32_t process, const std::string& world) const {
    return rank_name(topology_, process) + (world.empty() || world == mine_.world()
                                                ? ""
                                                : fmt::format(" (last seen expecting {})", world));
  }

  std::string name_missing(const std::vector<std::int32_t>& missing,
                           const std::vector<Hello>& hellos) const {
    constexpr std::size_t kShown = 8;
    std::vector<std::string> names;
    for (const std::int32_t p : std::span(missing).first(std::min(kShown, missing.size()))) {
      names.push_back(name_with_world(p, hellos[p].world()));
    }
    return fmt::format("{}", fmt::join(names, ", "));
  }

  /// Sleeps between two looks at the store, and returns the seconds since the start.
  double pause(const std::string& missing) {
    const double waited = stopwatch_.read(slept_);
    if (waited > timeout_ || given_up_) {
      fail<Timeout>(
          "initialize: {} never arrived in {:g} s, out of {}; check that every rank was "
          "launched (with srun, under Slurm), calls initialize, and shares the same store",
          missing, timeout_, mine_.world());
    }
    // Many processes that look often would hold up the late ones, and the store.
    const auto size = static_cast<double>(topology_.clients.size());
    slept_ =
        std::clamp(waited / 20, std::min(2e-4 * size, 0.05), std::clamp(size / 1000, 0.05, 0.4));
    std::this_thread::sleep_for(std::chrono::duration<double>(slept_));
    return waited;
  }

  [[noreturn]] void refuse_twin() const {
    fail(
        "initialize: another process also claims to be {}; give each its own rank, and each "
        "running job its own directory",
        rank_name(topology_, topology_.self));
  }

  Store& store_;
  const Topology& topology_;
  double timeout_;
  const std::atomic<bool>& given_up_;
  Hello mine_;
  Stopwatch stopwatch_;
  double slept_ = 0;
  std::int64_t requests_ = 0;
};

}  // namespace

Meeting meet(Store& store, const Topology& topology, const Introduction& self, double timeout,
             const std::atomic<bool>& given_up) {
  Attendance attendance(store, topology, self, timeout, given_up);
  Meeting meeting =
      conclude(topology, topology.self == 0 ? attendance.call_roll() : attendance.answer_roll());
  meeting.store_requests = attendance.requests();
  return meeting;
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

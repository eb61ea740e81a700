#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <random>
#include <vector>

#include "shardmesh/collectives/health/gossip.h"
#include "shardmesh/collectives/status.pb.h"

namespace shardmesh::testing {

/// A job's Gossips on a store that answers at once. Each beats at a phase of its own, and makes its
/// rounds as a Watchdog does.
class GossipSimulation {
 public:
  struct Process {
    Gossip gossip;
    double phase;
    bool stopped = false;
    proto::Status posted;
    std::int64_t requests = 0;
    std::vector<std::int32_t> lost;
    std::optional<double> heard_at;  ///< Of the first loss.
    std::vector<std::uint64_t> broken;
  };

  GossipSimulation(std::int32_t size, double liveness, unsigned seed = 0,
                   std::optional<double> timeout = {}) {
    std::mt19937 random(seed);
    for (std::int32_t p = 0; p < size; ++p) {
      all.push_back({Gossip(p, size, liveness, timeout.value_or(liveness)),
                     std::generate_canonical<double, 32>(random)});
      order_.push_back(p);
    }
    std::ranges::sort(order_, {}, [&](std::int32_t p) { return all[p].phase; });
  }

  double now() const { return now_; }

  void run(double seconds) {
    const double beat = all[0].gossip.beat();
    for (const double end = now_ + seconds; now_ < end; now_ += beat) {
      for (const std::int32_t p : order_) {
        if (all[p].stopped) continue;
        do {
          round(all[p], now_ + beat * all[p].phase);
        } while (all[p].gossip.has_news());
      }
    }
  }

  std::vector<Process> all;

 private:
  void round(Process& process, double now) {
    Gossip& gossip = process.gossip;
    if (gossip.is_due(now)) {
      process.posted.Clear();
      gossip.tell(process.posted, now);
      ++process.requests;
    }
    for (const std::int32_t contact : gossip.contacts())
      gossip.hear(contact, all[contact].posted, now);
    process.requests += std::ssize(gossip.contacts());
    gossip.judge(now);
    const Gossip::News news = gossip.take_news();
    if (!news.lost.empty() && !process.heard_at) process.heard_at = now;
    process.lost.insert(process.lost.end(), news.lost.begin(), news.lost.end());
    for (const auto& entry : news.broken) process.broken.push_back(entry.first);
  }

  std::vector<std::int32_t> order_;
  double now_ = 0;
};

}  // namespace shardmesh::testing

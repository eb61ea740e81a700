// Simulates the health protocol in jobs too large to start. scale.py runs it as
//   health_benchmark PROCESSES LIVENESS
// It prints a process's requests each second, and the median and worst seconds until one hears of a
// death, over five deaths.

#include <fmt/core.h>

#include <cstdio>
#include <stdexcept>
#include <string>

#include "shardmesh/tests/support/gossip_simulation.h"

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("give PROCESSES and LIVENESS");
  const int size = std::stoi(argv[1]);
  const double liveness = std::stod(argv[2]);
  std::vector<double> delays;
  double rate = 0;
  for (int death = 0; death < 5; ++death) {
    shardmesh::testing::GossipSimulation job(size, liveness, death, /*timeout=*/600);
    job.run(liveness / 2);
    for (const auto& process : job.all) {
      rate = std::max(rate, static_cast<double>(process.requests) / job.now());
    }
    const int victim = death * (size - 1) / 4;
    job.all[victim].stopped = true;
    const double died_at = job.now();
    job.run(2 * liveness);
    for (const auto& process : job.all) {
      if (process.stopped) continue;
      if (!process.heard_at || process.lost != std::vector{victim}) {
        throw std::runtime_error("a process did not lose exactly the one that died");
      }
      delays.push_back(*process.heard_at - died_at);
    }
  }
  std::ranges::sort(delays);
  fmt::print("{} {} {}\n", rate, delays[delays.size() / 2], delays.back());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

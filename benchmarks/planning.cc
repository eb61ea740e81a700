// Times one rank's part of a plan, in jobs too large to start. planning.py runs it as
//   planning_benchmark all-to-all DEVICES | experts TENSORS

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <numeric>
#include <string>
#include <vector>

#include "shardmesh/plan/schedule.h"

namespace shardmesh {
namespace {

/// One process for each device, eight to a host.
Placement gpus(std::int32_t first, std::int32_t count) {
  std::vector<Slot> slots;
  slots.reserve(count);
  for (std::int32_t process = first; process < first + count; ++process) {
    slots.push_back({process / 8, {process, DeviceKind::kGpu}});
  }
  return Placement(std::move(slots));
}

std::vector<Move> all_to_all(std::int32_t devices) {
  const auto side = [&, placement = gpus(0, devices)](std::string_view splits) {
    return Side{DType::kBFloat16, Layout::parse(fmt::format("x={}:{}", devices, splits)),
                placement};
  };
  return {{{devices, 8 * std::int64_t{devices}}, side("[x,_]"), side("[_,x]")}};
}

/// From FSDP on 256 trainers to 128 servers, 16 replicas of 8-way tensor parallelism. Each layer
/// has 96 experts of three matrices each, and twelve other tensors.
std::vector<Move> experts(std::int32_t tensors) {
  const Placement trainers = gpus(0, 256);
  const Placement servers = gpus(256, 128);
  const auto move = [&](Dims shape, std::string_view splits) {
    const Layout from = Layout::parse(shape.size() == 1 ? "fsdp=256:[fsdp]" : "fsdp=256:[fsdp,_]");
    const Layout to = Layout::parse(fmt::format("dp=16,tp=8:{}", splits));
    return Move{
        std::move(shape), {DType::kFloat32, from, trainers}, {DType::kBFloat16, to, servers}};
  };
  std::vector<Move> layer(4, move({4096}, "[_]"));
  layer.insert(layer.end(), 6, move({8192, 4096}, "[tp,_]"));
  layer.insert(layer.end(), 2, move({4096, 8192}, "[_,tp]"));
  for (int expert = 0; expert < 96; ++expert) {
    layer.insert(layer.end(), 2, move({1536, 4096}, "[tp,_]"));
    layer.push_back(move({4096, 1536}, "[_,tp]"));
  }
  std::vector<Move> moves;
  moves.reserve(tensors);
  while (std::ssize(moves) < tensors) moves.push_back(layer[moves.size() % layer.size()]);
  return moves;
}

/// The median over some repeats, and the messages in the schedule.
std::pair<double, std::size_t> time_rank(const std::vector<Move>& moves, const Rank& rank) {
  std::vector<double> seconds;
  std::size_t messages = 0;
  while (seconds.size() < 3 || std::accumulate(seconds.begin(), seconds.end(), 0.0) < 0.3) {
    const auto start = std::chrono::steady_clock::now();
    const Schedule schedule = make_schedule(Plan(moves), rank);
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    messages = 0;
    for (const Round& round : schedule.rounds) {
      for (const Stage& stage : round) messages += stage.sends.size() + stage.receives.size();
    }
  }
  std::sort(seconds.begin(), seconds.end());
  return {seconds[seconds.size() / 2], messages};
}

/// getrusage would count the memory of the process that started this one.
std::int64_t peak_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (word == "VmHWM:" && status >> word) return std::stoll(word) * 1024;
  }
  throw std::runtime_error("/proc/self/status gives no peak memory");
}

}  // namespace
}  // namespace shardmesh

int main(int argc, char** argv) try {
  using namespace shardmesh;
  if (argc != 3) throw std::invalid_argument("give all-to-all DEVICES, or experts TENSORS");
  const int size = std::stoi(argv[2]);
  const auto moves = std::string(argv[1]) == "experts" ? experts(size) : all_to_all(size);
  const auto slower = std::max(time_rank(moves, moves[0].from.placement[3].rank),
                               time_rank(moves, moves[0].to.placement[3].rank));
  fmt::print("{} {} {}\n", slower.first, slower.second, peak_bytes());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

// The part of Runtime that picks among an autotuned call's candidates.

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/text.h"
#include "shardmesh/kernels/call/checks.h"
#include "shardmesh/kernels/call/runtime.h"

namespace shardmesh::kernels {
namespace {

struct HashParameter {
  Hasher& hasher;

  void operator()(const ArrayParameter& array) const { hasher.add(array.bytes_to_zero); }
  void operator()(const TmaParameter& tma) const {
    hasher.add_all(tma.shape).add_all(tma.strides).add_all(tma.block_shape);
  }
  // A float, such as a learning rate, changes often and seldom changes the speed.
  void operator()(float /*value*/) const {}
  void operator()(double /*value*/) const {}
  template <class Integer>
  void operator()(Integer value) const {
    hasher.add(value);
  }
};

std::uint64_t tuning_key(const AutotunedCall& call, const GpuFacts& gpu) {
  Hasher hasher;
  hasher.add_text(gpu.name).add(gpu.multiprocessors).add(call.configs.size());
  for (const AutotunedCall::Config& config : call.configs) {
    const Kernel& kernel = config.call.kernel;
    hasher.add(std::hash<std::string>()(kernel.code.digest())).add_all(config.call.grid);
    hasher.add(kernel.num_warps).add(kernel.num_ctas).add(kernel.shared_mem_bytes);
    for (const Parameter& p : config.call.parameters) std::visit(HashParameter{hasher}, p);
  }
  return hasher.value();
}

/// Host copies of the inputs that the candidates overwrite.
class Backup {
 public:
  Backup(const AutotunedCall& call, const Site& site) : site_(site) {
    for (const AutotunedCall::Alias& alias : call.aliases) {
      if (alias.bytes == 0) continue;
      void* data = site.buffers[alias.input].data;
      std::vector<char>& copy = saved_.emplace_back(data, alias.bytes).second;
      site.driver->copy(copy.data(), data, copy.size(), site.stream);
    }
  }

  void restore() const {
    for (const auto& [data, copy] : saved_) {
      site_.driver->copy(data, copy.data(), copy.size(), site_.stream);
    }
  }

 private:
  Site site_;
  std::vector<std::pair<void*, std::vector<char>>> saved_;
};

/// The first of the fastest, and the seconds of one of its launches.
std::pair<std::size_t, double> race(const std::vector<Runtime::Ready>& choices, int launches) {
  std::pair<std::size_t, double> best;
  for (std::size_t c = 0; c < choices.size(); ++c) {
    const Runtime::Ready& choice = choices[c];
    enqueue(choice);
    const auto repeat = [&] {
      for (int i = 0; i < launches; ++i) enqueue(choice);
    };
    const double seconds = choice.site.driver->time(repeat, choice.site.stream) / launches;
    if (c == 0 || seconds < best.second) best = {c, seconds};
  }
  return best;
}

std::size_t fastest(const std::vector<Runtime::Ready>& choices) {
  constexpr double kSecondsEach = 0.01;
  constexpr double kMostLaunches = 100;
  const double once = std::max(race(choices, 1).second, 1e-9);
  return race(choices, static_cast<int>(std::clamp(kSecondsEach / once, 1.0, kMostLaunches))).first;
}

}  // namespace

std::vector<Runtime::Ready> Runtime::candidates(const AutotunedCall& call, const Site& site) {
  const GpuFacts& gpu = site.driver->facts();
  std::vector<Ready> choices;
  for (const AutotunedCall::Config& config : call.configs) {
    if (config.call.kernel.shared_mem_bytes > gpu.max_shared_bytes) continue;
    if (!config.call.has_empty_grid() && !fits(config.call, *load(config.call, site), gpu))
      continue;
    choices.push_back(prepare_checked(config.call, site));
  }
  if (choices.empty()) {
    fail("launch of {}: No launchable configs. None of the {} fits {}; add one with smaller blocks",
         quote(call.name), call.configs.size(), gpu.name);
  }
  return choices;
}

const KernelCall* Runtime::winner(const AutotunedCall& call, const Driver& driver) {
  const std::optional<std::size_t> index = winners_.find(tuning_key(call, driver.facts()));
  return index ? &call.configs.at(*index).call : nullptr;
}

Runtime::Ready Runtime::tune(const AutotunedCall& call, const Site& site) {
  const std::vector<Ready> choices = candidates(call, site);
  const Backup backup(call, site);
  const KernelCall* best = nullptr;
  try {
    best = choices[fastest(choices)].call;
  } catch (...) {
    try {
      backup.restore();
    } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): the first failure is the cause.
    }
    throw;
  }
  backup.restore();
  ++tunings_;
  const auto config = std::find_if(call.configs.begin(), call.configs.end(),
                                   [&](const auto& each) { return &each.call == best; });
  // If another thread has tuned it meanwhile, its winner stands, so that replicas stay equal.
  const std::size_t index =
      winners_.insert(tuning_key(call, site.driver->facts()), config - call.configs.begin());
  return prepare_checked(call.configs.at(index).call, site);
}

}  // namespace shardmesh::kernels

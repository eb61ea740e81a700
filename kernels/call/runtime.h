#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "shardmesh/core/lru_cache.h"
#include "shardmesh/kernels/call.h"
#include "shardmesh/kernels/call/driver.h"
#include "shardmesh/kernels/launch.h"

namespace shardmesh::kernels {

/// Where one launch runs.
struct Site {
  Driver* driver;
  std::span<const BufferRef> buffers;
  Stream stream;
};

/// Launches calls, and keeps bounded caches of what that takes. Threads may share it.
class Runtime {
 public:
  /// A launch that has passed every check. It points into the call and the site's buffers.
  struct Ready {
    Site site;
    const KernelCall* call = nullptr;    ///< Null until `tuned` has a winner.
    std::shared_ptr<Function> function;  ///< Null for an empty grid.
    const AutotunedCall* tuned = nullptr;
  };

  explicit Runtime(std::size_t max_modules = 512) : functions_(max_modules) {}

  /// The one that all launches share; it starts one if there is none.
  static std::shared_ptr<Runtime> shared();

  /// Checks a launch and loads its code, but queues nothing.
  Ready prepare(const AnyCall& call, const Site& site);
  /// Tunes if that is still to do, and launches.
  void run(const Ready& ready);
  /// Loads and tunes ahead of a launch, on zeros of its own: it reads only the buffers' sizes.
  void warm_up(const AnyCall& call, const Site& site);

  /// Compiled source, by all that decides the result.
  LruCache<std::string, Code> compiled{512};
  std::atomic<std::int64_t> compilations{0};
  /// Calls, by the compressed bytes that XLA passes.
  LruCache<std::string, std::shared_ptr<const AnyCall>> parsed{512};

  RuntimeStats stats() const;

 private:
  struct FunctionKey {
    const Driver* driver;
    Code code;

    bool operator==(const FunctionKey& other) const {
      return driver == other.driver && code.digest() == other.code.digest();
    }
  };
  struct HashKey {
    std::size_t operator()(const FunctionKey& key) const {
      return std::hash<std::string>()(key.code.digest()) ^ std::hash<const Driver*>()(key.driver);
    }
  };

  std::shared_ptr<Function> load(const KernelCall& call, const Site& site);
  Ready prepare_checked(const KernelCall& call, const Site& site);
  /// The candidates that fit the GPU; there is at least one.
  std::vector<Ready> candidates(const AutotunedCall& call, const Site& site);
  /// Null if the call has not been tuned on this model of GPU.
  const KernelCall* winner(const AutotunedCall& call, const Driver& driver);
  Ready tune(const AutotunedCall& call, const Site& site);

  LruCache<FunctionKey, std::shared_ptr<Function>, HashKey> functions_;
  LruCache<std::uint64_t, std::size_t> winners_{4096};
  std::atomic<std::int64_t> launches_{0};
  std::atomic<std::int64_t> tunings_{0};
};

/// Clears the buffers and launches, with no checks.
void enqueue(const Runtime::Ready& ready);

}  // namespace shardmesh::kernels

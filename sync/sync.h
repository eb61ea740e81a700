#pragma once

// Weight sync between programs that start, stop and fail apart. docs/weight-sync.md is the guide.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardmesh/collectives/store.h"
#include "shardmesh/device/options.h"
#include "shardmesh/device/quantized.h"
#include "shardmesh/device/view.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// All of a named tensor, or one box of it.
struct Part {
  // NOLINTBEGIN(google-explicit-constructor)
  Part(View whole);
  Part(const DTensor& whole) : Part(View(whole)) {}
  Part(const Quantized& whole) : Part(View(whole)) {}
  Part(const Tensor& whole) : Part(DTensor(whole)) {}
  // NOLINTEND(google-explicit-constructor)
  /// `box` has the elements from index `start` on, of a tensor of `shape`. Throws InvalidArgument.
  Part(Part box, Dims shape, Dims start);

  View view;
  Dims shape;
  Dims start;
};

/// What one process holds, by name. A name may have several parts.
using Parts = std::multimap<std::string, Part>;

/// What publishers and subscribers have in common.
struct SyncOptions {
  /// Where they meet: a directory that all can reach, or else a store.
  std::string directory;
  std::shared_ptr<Store> store;
  /// This process's place among those that publish, or subscribe, together. The default is its
  /// place in its job.
  std::optional<int> rank;
  std::optional<int> size;
  /// In seconds, for calls that give none.
  double timeout = 300;
  /// Compares checksums of the source and the destination after every pull.
  bool verify = false;
};

struct PublisherOptions {
  /// Floating-point tensors are published as if they had been cast to this.
  std::optional<DType> dtype;
  /// The name or address of this host at which other hosts reach it. The default is
  /// SHARDMESH_ADDRESS, or else the host's name and all its interfaces.
  std::string address;
};

struct PublishOptions {
  /// How many subscribers must have got the version. The default is 1, or 0 for a snapshot.
  std::optional<int> wait_for;
  std::optional<double> timeout;
  /// Offers a copy, which stays on offer until the next call.
  bool snapshot = false;
  /// On rank 0: once it returns false, the call waits only for the subscribers that have begun.
  std::function<bool()> keep_waiting;
  /// Those that write the tensors.
  Streams streams;
};

/// Who got a version. It is the same on all ranks.
struct SyncReport {
  std::int64_t version = 0;
  std::vector<std::string> delivered;
  std::map<std::string, std::string> failed;  ///< With the reasons.
};

/// Offers versions of named tensors. Every rank makes one, from the tensors that it holds, and
/// makes the same calls. Threads may share it; their calls take turns.
class Publisher {
 public:
  /// Waits for nobody. Throws InvalidArgument.
  Publisher(Parts tensors, const SyncOptions& options, const PublisherOptions& own = {});
  Publisher(Publisher&&) noexcept;
  Publisher& operator=(Publisher&&) noexcept;
  ~Publisher();

  /// Offers the tensors as `version`, and waits for `wait_for` subscribers and for all that have
  /// begun, or until the timeout. The tensors may change as soon as it returns.
  ///
  /// No subscriber can make it throw. If one of its own ranks is lost it throws
  /// CommunicationError, and all of them need a new Publisher.
  SyncReport publish(std::int64_t version, const PublishOptions& options = {});

  /// For later calls, if the tensors have moved.
  void set_tensors(Parts tensors);
  /// Ends the offer, and lets go of the tensors.
  void close();

 private:
  class State;

  std::unique_ptr<State> state_;
};

struct SubscriberOptions {
  /// As the publisher reports it, and the same on all its ranks. The default is unique.
  std::string name;
  /// The memory in which values wait to be quantised. The largest shard may pass it.
  std::int64_t max_scratch = std::int64_t{256} << 20;
};

struct PullOptions {
  std::optional<double> timeout;
  /// Waits for this one, and takes it even if the subscriber has it already.
  std::optional<std::int64_t> version;
  std::optional<bool> verify;
  /// Those that use the tensors.
  Streams streams;
};

struct PublishedTensor {
  Dims shape;
  DType dtype;
};

/// What a subscriber has done in this process.
struct SubscriberStats {
  std::int64_t plans = 0;
  /// Received over "cuda_ipc", "shared_memory", "nccl" and "tcp".
  std::map<std::string, std::int64_t> bytes_by_link;
};

/// Fills tensors from a Publisher's, in any layout and floating-point dtype. The ranks of a job
/// each make one and pull together. Threads may share it; their calls take turns.
class Subscriber {
 public:
  /// Waits for nobody. Throws InvalidArgument.
  Subscriber(Parts tensors, const SyncOptions& options, const SubscriberOptions& own = {});
  Subscriber(Subscriber&&) noexcept;
  Subscriber& operator=(Subscriber&&) noexcept;
  ~Subscriber();

  /// The version on offer now, if any.
  std::optional<std::int64_t> poll();
  /// Waits for an offer, and lists its tensors. Throws Timeout.
  std::map<std::string, PublishedTensor> published(std::optional<double> timeout = {});

  /// Waits for an offer that it does not have yet, and returns its version when the tensors of all
  /// ranks hold exactly that. Throws InvalidArgument, before anything is written, if they do not
  /// fit the published ones, and CommunicationError if it cannot finish. It may be called again.
  std::int64_t pull(const PullOptions& options = {});
  /// What the tensors hold: nothing at first, while a pull writes, and after one that failed.
  std::optional<std::int64_t> version() const;

  const std::string& name() const;
  SubscriberStats stats() const;
  /// For later pulls. `version` is then nothing, unless these hold the `same_values`.
  void set_tensors(Parts tensors, bool same_values = false);
  /// Lets go of the tensors, and of the publisher's memory.
  void close();

 private:
  class State;

  std::unique_ptr<State> state_;
};

}  // namespace shardmesh
#pragma GCC visibility pop

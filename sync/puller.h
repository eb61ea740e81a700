#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardmesh/sync/data/feed.h"
#include "shardmesh/sync/data/source.h"
#include "shardmesh/sync/destinations.h"
#include "shardmesh/sync/meeting.h"

namespace shardmesh::sync {

/// Reads offers into a subscribing process's tensors, and serves them to its neighbours meanwhile.
/// It keeps its plan until a catalogue or the tensors change. Threads must take turns.
class Puller {
 public:
  /// `turn` is as for a Reader.
  Puller(const wire::Place& place, std::string owner, std::uint64_t turn, std::int64_t max_scratch);

  void set_tensors(Parts tensors);
  const Buffers& buffers() const { return destinations_->buffers(); }

  /// Begins a pull, and returns what its neighbours need to read from it.
  wire::Neighbour begin();
  /// Also connects to the sources. Writes nothing. Throws InvalidArgument if the tensors do not
  /// fit.
  void plan(const std::shared_ptr<const wire::Copy>& published, const wire::FromDesk& grant,
            bool verify, const Deadline& deadline);
  void read(const wire::FromDesk& grant, bool verify, const Deadline& deadline);
  /// Ends the pull. If it failed in the middle of the reading, it drops all connections.
  void end();

  /// Lets go of the memory of sources that have freed it or ended. Another thread may call it,
  /// except from `plan` to `end`.
  void tend();

  const SubscriberStats& stats() const { return stats_; }

 private:
  struct Neighbour {
    wire::Neighbour contact;
    std::shared_ptr<const wire::Copy> catalogue;
  };
  /// The source's secret and memory, and this process's memory.
  using FeedKey = std::tuple<std::string, Memory, Memory>;

  void find_neighbours(const wire::FromDesk& grant, const Deadline& deadline);
  void update_plan();
  /// Calls `work(errand, feed, patience)` for each errand, and names the source in its errors.
  template <class Work>
  void for_each_feed(const Deadline& deadline, const Work& work);
  /// To all sources at once. A timeout leaves them connecting, for the next pull.
  void connect(const Deadline& deadline);
  /// If a neighbour fails in `work`, plans without neighbours, and runs it again.
  void with_or_without_neighbours(const std::function<void()>& work);
  void run_plan(std::uint64_t offer, bool verify, const Deadline& deadline);
  /// Quantises straight from mapped memory, if it can.
  bool bypass_staging();
  const wire::Shelf& shelf_of(const Errand& errand) const;
  FeedKey key_of(const Errand& errand) const;
  Porter& porter_of(Memory memory);

  Reader reader_;
  std::int64_t max_scratch_;
  SubscriberStats stats_;
  std::shared_ptr<CachingAllocator> pool_ = std::make_shared<CachingAllocator>();
  std::map<Memory, Porter> porters_;

  // Each of these is made from those before it.
  std::unique_ptr<Destinations> destinations_;
  std::shared_ptr<const wire::Copy> published_;
  std::unique_ptr<Wants> wants_;
  std::vector<Neighbour> neighbours_;
  std::vector<std::shared_ptr<const wire::Copy>> planned_from_;
  std::optional<Reading> reading_;

  /// With the number of the plan that each has its errand from.
  std::map<FeedKey, std::pair<std::unique_ptr<Feed>, std::int64_t>> feeds_;
  std::vector<Feed*> feed_of_errand_;                                // During a pull.
  std::vector<std::shared_ptr<const std::vector<Inflow>>> inflows_;  // That a bypass was tried for.
  bool has_bypass_ = false;
  bool in_reading_ = false;

  std::shared_ptr<const Stock> stock_;
  std::shared_ptr<const wire::Copy> own_catalogue_;
  std::shared_ptr<Offer> offer_;
  std::uint64_t ticket_ = 0;
  Source source_;
  wire::Shelf shelf_;
};

}  // namespace shardmesh::sync

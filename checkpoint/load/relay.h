#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "shardmesh/checkpoint/companions.h"
#include "shardmesh/collectives/session.h"
#include "shardmesh/device/device.h"

namespace shardmesh::checkpoint {

/// A stored tensor, and where it goes.
struct Order {
  Reading reading;
  View out;
};

/// Tensors on one mesh of which several processes would read the same bytes. Instead, each process
/// reads *bands* of rows that no other does, and a relayout takes those to their destinations. It
/// goes in rounds, so the bands take little memory.
///
/// Two tensors that were saved as four shards of rows, on three processes:
///
///     process   0        1        2
///     round 0   a[0:2]   a[2:4]   a[4:6]
///               a[6:8]   b[0:2]   b[2:4]
///     round 1   b[4:6]   b[6:8]
class Relay {
 public:
  Relay(const Session& session, Mesh mesh);

  /// Whether reading straight into the destination would read some bytes in several processes.
  bool would_save_reads(const Order& order) const;
  void add(const Catalog& catalog, Order order);

  /// Equal in processes that have added the same.
  std::uint64_t fingerprint() const { return fingerprint_; }
  std::uint32_t num_processes() const { return readers_.size(); }
  std::size_t num_rounds() const { return rounds_.size(); }
  std::int64_t own_bytes() const { return own_bytes_; }
  const std::vector<Order>& orders() const { return orders_; }

  /// Allocates the round's bands, if it has that round, and appends the orders that fill them.
  void begin_round(std::size_t round, Device& device, const Streams& streams,
                   std::vector<Order>& reads);
  /// Moves them on. All of the mesh's processes call it.
  void end_round(Device& device, const Streams& streams);

 private:
  /// Consecutive bands of one tensor, for consecutive readers.
  struct Leg {
    std::size_t order;
    std::size_t dim;
    std::int64_t start;
    std::size_t first_reader;
    Dims sizes;
  };

  Mesh mesh_;
  Placement placement_;
  std::int32_t self_;
  Dims readers_;  // Each process's first position, ascending.
  bool has_fast_links_;
  std::uint64_t fingerprint_;

  std::vector<Order> orders_;
  std::vector<std::vector<Leg>> rounds_;
  Dims loads_;            // Each reader's bytes in the last round.
  std::size_t next_ = 0;  // The reader whose turn it is.
  std::int64_t own_bytes_ = 0;

  std::vector<View> bands_;
  std::vector<View> targets_;
};

/// Moves the orders for which it saves reads into a relay for their mesh. By fingerprint.
std::map<std::uint64_t, Relay> take_relays(const Session& session, const Catalog& catalog,
                                           std::vector<Order>& orders);

}  // namespace shardmesh::checkpoint

#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "shardmesh/collectives/nccl/pair.h"
#include "shardmesh/sync/catalogue/reading.h"
#include "shardmesh/sync/data/mapped.h"
#include "shardmesh/sync/data/vats.h"
#include "shardmesh/sync/net/line.h"

namespace shardmesh::sync {

/// The best way from one shelf to another.
wire::Route choose_route(const wire::Shelf& from, const wire::Shelf& to);
std::string_view name(wire::Route route);

/// The answer of a Source, past any interim ones. Throws the problem that it may have.
wire::FromSource await_answer(const Line& line, const Patience& patience,
                              const std::function<void(const wire::FromSource&)>& hear);

/// Carries errands from one shelf into one of this process's memories. It keeps its connection, its
/// mappings and its programs from pull to pull. After a call has thrown, it must be dropped.
///
/// A pull calls `open`, `read` for each round, `close` and `confirm`. The first and the third wait
/// for no answer, so many feeds can make them at once.
class Feed {
 public:
  /// `porter` serves `own`, and must outlive the feed.
  Feed(const wire::Shelf& shelf, const wire::Shelf& own, Porter& porter, const Patience& patience);

  wire::Route route() const { return route_; }

  /// Whether a pull may begin. NCCL takes a while to connect, which goes on between pulls too.
  bool is_connected(const Patience& patience);

  /// For later pulls. All three must last until the next call.
  void assign(const Reading& reading, const Errand& errand, std::span<const Want> wants);

  void open(std::uint64_t offer, const Patience& patience);
  void read(std::uint32_t round, const Patience& patience);
  /// Throws CommunicationError, naming a tensor, unless both ends have the same checksums.
  void verify(std::uint32_t round, const Patience& patience);
  void close(const Patience& patience);
  /// Throws unless the offer was held from `open` to `close`.
  void confirm(const Patience& patience);

  /// Once a round has been read: the boxes of the rounds after the first, as they are mapped. Null
  /// if they must be fetched. It is another object whenever they have moved.
  const std::shared_ptr<const std::vector<Inflow>>& inflows() const { return inflows_; }

  /// Between readings: follows what the source has said, and throws Hangup if it has gone.
  void tend();

  /// How often the source has been heard from.
  std::uint64_t answers() const { return answers_; }

 private:
  struct Round {
    std::optional<Parcels> unpacking;
    std::optional<Parcels> checking;
    std::vector<std::size_t> checked_wants;  // By item.
    // On the route CUDA_IPC. Values that are rounded twice are packed and unpacked.
    Copies copies;
    std::optional<Parcels> packing;
  };

  /// Calls `visit(kind, want, span)` with the destination of each box, in the order's order.
  template <class Visit>
  void for_each_box(Visit visit) const;
  wire::FromSource answer(const Patience& patience);
  void await_opening(const Patience& patience);
  void bind_mapped(std::span<const std::int64_t> operands);
  void bind_parcels();
  void request(std::uint32_t round, std::size_t parcel, bool checksums, const Patience& patience);
  void receive(const Parcels& parcels, std::size_t parcel, const Patience& patience);

  Line line_;
  int ordinal_;
  wire::Route route_;
  Porter& porter_;
  std::uint64_t answers_ = 0;

  const Reading* reading_ = nullptr;
  const Errand* errand_ = nullptr;
  std::span<const Want> wants_;
  bool ordered_ = false;
  bool opening_ = false;
  std::map<std::uint32_t, Round> rounds_;
  std::shared_ptr<const std::vector<Inflow>> inflows_;

  std::optional<Borrower> borrower_;
  std::shared_ptr<char> ring_;
  bool source_connects_ = false;
  std::unique_ptr<nccl::Pair> pair_;
};

}  // namespace shardmesh::sync

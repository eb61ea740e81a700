#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shardmesh/sync/catalogue/catalogue.h"

namespace shardmesh::sync {

/// Decides, for a whole publisher, what is on offer and who may read it. It runs in rank 0, and
/// does no I/O: every rank of the publisher and of each subscriber is a *caller* that asks and then
/// waits for the answer. Threads must take turns.
///
/// A call of `publish` goes through these phases:
///
///     kGathering  The ranks arrive. A snapshot from the last call is still on offer.
///     kDraining   Nothing is on offer. Readers of all snapshots but one finish.
///     kPreparing  The ranks take hold of the new offer.
///     kServing    Subscribers whose ranks have all asked get a *lease*, plan, and read.
class Desk {
 public:
  using Caller = std::uint64_t;
  using Answer = std::function<void(Caller, const wire::FromDesk&)>;

  /// Offers and catalogues are numbered on from `first_id`.
  Desk(int size, std::uint64_t first_id, Answer answer);

  /// Times are in seconds. Throws CommunicationError if the caller is to be hung up on.
  void hear(Caller caller, wire::ToDesk request, double now);
  void hang_up(Caller caller, double now);
  /// Does what has become due.
  void advance(double now);

  std::shared_ptr<const wire::Copy> catalogue() const { return catalogue_; }

 private:
  enum class Phase : std::uint8_t { kGathering, kDraining, kPreparing, kServing, kBroken };
  struct Seat {
    std::optional<Caller> caller;
    bool waiting = false;  // For the end of this phase.
    wire::ToDesk::Arrive arrival;
  };
  struct Offer {
    std::uint64_t id;
    std::int64_t version;
    bool verify;
  };
  struct Member {
    Caller caller;
    wire::ToDesk::Ask ask;
    int steps = 0;
  };
  struct Lease {
    std::uint64_t offer;
    std::vector<Member> members;  // By rank.
    std::set<Caller> follows;     // The neighbours that it may be reading from.
    int steps = 0;                // That all members have made.
    double leave_at = 0;          // Once they have read: when it stops waiting for its followers.
    double linger = 1e9;

    const std::string& name() const { return members[0].ask.name(); }
  };
  using Leases = std::list<Lease>;

  void arrive(Caller caller, wire::ToDesk::Arrive arrival, double now);
  void step(Caller caller, const wire::ToDesk::Step& step, double now);
  void ask(Caller caller, const wire::ToDesk::Ask& ask);

  bool all_wait(double now);
  void begin_call(double now);
  void drain(double now);
  void serve(double now);
  /// Answers all the ranks that wait, and goes on to `next`. Rank 0 hears last of all callers,
  /// because it may then end, and the desk with it.
  void end_phase(const wire::FromDesk& answer, Phase next);
  void refuse_call(const wire::Problem& problem, Phase next);

  wire::FromDesk describe_offer() const;
  void grant_leases();
  void grant(std::vector<Member> members);
  void confirm_leases(double now, bool at_once);
  /// With no problem, as a success.
  Leases::iterator end_lease(Leases::iterator lease, const wire::Problem* problem);
  void revoke_leases(const std::function<bool(const Lease&)>& which);

  Answer answer_;
  std::uint64_t last_id_;
  Phase phase_ = Phase::kGathering;
  std::vector<Seat> seats_;
  std::optional<wire::Problem> problem_;  // Of this call; or for good, once it is broken.
  double ranks_due_ = 0;
  double deadline_ = 0;
  std::size_t wait_for_ = 0;

  std::vector<Catalogue> by_rank_;
  bool changed_ = true;
  std::shared_ptr<const wire::Copy> catalogue_ = std::make_shared<wire::Copy>();

  Offer latest_{};
  bool on_offer_ = false;
  std::vector<Member> asking_;
  Leases leases_;
  std::set<std::string> delivered_;
  std::map<std::string, std::string> failed_;
};

}  // namespace shardmesh::sync

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/runtime/profiler.h"
#include "shardmesh/sync/data/source.h"
#include "shardmesh/sync/desk_server.h"
#include "shardmesh/sync/meeting.h"
#include "shardmesh/sync/problem.h"

namespace shardmesh {
namespace sync {
namespace {

/// How much longer than the desk a rank waits, so that it hears who was late.
constexpr double kGrace = 5;

std::vector<Holding> holdings_of(const Parts& parts, std::optional<DType> wanted) {
  std::vector<Holding> holdings;
  for (const auto& entry : parts) {
    const Part& part = entry.second;
    const DType dtype = checkpoint::cast_dtype("Publisher", part.view.dtype(), wanted);
    if (holdings.empty() || holdings.back().name != entry.first)
      holdings.push_back({entry.first, part.shape, dtype});
    Holding& holding = holdings.back();
    for_name("Publisher", entry.first, [&] {
      if (!part.view.quantized().empty())
        fail("it is quantised; publish its values, or its codes and its scales under two names");
      if (part.shape != holding.shape || dtype != holding.dtype)
        fail("its parts differ in the whole shape or in the dtype");
      for (const std::vector<Piece>& pieces : {pieces_of(part), constants_of(part)})
        holding.pieces.insert(holding.pieces.end(), pieces.begin(), pieces.end());
    });
  }
  return holdings;
}

class Publishing {
 public:
  Publishing(Parts tensors, const SyncOptions& options, const PublisherOptions& own)
      : meeting_("Publisher", options),
        timeout_(options.timeout),
        verify_(options.verify),
        dtype_(own.dtype),
        tcp_(own.address.empty() ? environment("SHARDMESH_ADDRESS").value_or("") : own.address),
        source_(meeting_.place(), tcp_) {
    set_tensors(std::move(tensors));
    if (meeting_.rank() != 0) return;
    meeting_.post(desk_.emplace(meeting_.size(), meeting_.place(), tcp_).address());
  }
  Publishing(const Publishing&) = delete;
  Publishing& operator=(const Publishing&) = delete;
  ~Publishing() { line_.hang_up(); }

  void set_tensors(Parts tensors) {
    wire::Shelf shelf;
    *shelf.mutable_address() = source_.address();
    shelf.set_owner(fmt::format("rank {} of the publisher", meeting_.rank()));
    auto stock = std::make_shared<const Stock>(holdings_of(tensors, dtype_));
    Catalogue catalogue = catalogue_of(stock->holdings(), shelf);
    if (catalogue.SerializeAsString() != catalogue_.SerializeAsString()) listed_ = false;
    catalogue_ = std::move(catalogue);
    live_ = std::move(stock);
    buffers_ = Buffers(tensors);
    tensors_ = std::move(tensors);
  }

  SyncReport publish(std::int64_t version, const PublishOptions& options) {
    const double timeout = Deadline("publish", options.timeout.value_or(timeout_)).seconds();
    if (options.wait_for.value_or(0) < 0)
      fail("publish: wait_for is {}; give 0 or more", *options.wait_for);
    if (!broken_.empty()) throw CommunicationError(broken_);
    const double patience = std::max(timeout, timeout_);
    const Deadline queued("publish", patience);
    buffers_.await("publish", options.streams, Access::kRead,
                   [&] { queued.check("the GPU's work on the tensors to publish"); });

    wire::ToDesk request;
    wire::ToDesk::Arrive& arrival = *request.mutable_arrive();
    arrival.set_rank(meeting_.rank());
    arrival.set_size(meeting_.size());
    arrival.set_version(version);
    arrival.set_snapshot(options.snapshot);
    arrival.set_verify(verify_);
    arrival.set_wait_for(options.wait_for.value_or(options.snapshot ? 0 : 1));
    arrival.set_timeout(timeout);
    arrival.set_patience(patience);
    if (!std::exchange(listed_, true)) *arrival.mutable_catalogue() = catalogue_;

    wire::FromDesk answer;
    try {
      answer = arrive(request, Deadline("publish", patience + timeout + kGrace));
      if (!answer.has_problem())
        answer = offer(answer, options, patience, Deadline("publish", patience + timeout + kGrace));
    } catch (const CommunicationError& error) {
      *answer.mutable_problem() = problem_of(error);
    } catch (...) {
      give_up("an earlier call was interrupted");
      throw;
    }
    if (answer.has_problem() && answer.problem().kind() != wire::Problem::INVALID)
      raise("", make_problem(give_up(answer.problem().text()), answer.problem().kind()));
    if (no_memory_) std::rethrow_exception(std::exchange(no_memory_, nullptr));
    if (answer.has_problem()) raise("publish: ", answer.problem());

    SyncReport report{version, {answer.delivered().begin(), answer.delivered().end()}};
    for (int i = 0; i < answer.failed_size(); ++i)
      report.failed[answer.failed(i)] = answer.reasons(i);
    return report;
  }

 private:
  wire::FromDesk arrive(const wire::ToDesk& request, const Deadline& deadline) {
    constexpr std::string_view kWhat = "rank 0 of the publisher";
    if (!line_ && !desk_) return meeting_.call_desk(request, line_, deadline, kWhat);
    const Patience patience = [&] { deadline.check(kWhat); };
    if (!line_) line_ = Line::dial(own_desk(), meeting_.place(), patience);
    return converse(request, patience);
  }

  wire::Address own_desk() const {
    wire::Address address = desk_->address();
    if (tcp_.empty()) address.set_tcp_host("localhost");
    return address;
  }

  wire::FromDesk converse(const wire::ToDesk& request, const Patience& patience) const {
    try {
      line_.send(request, patience);
      return line_.receive<wire::FromDesk>(patience);
    } catch (const Hangup&) {
      throw CommunicationError("rank 0 of the publisher has ended, or closed it");
    }
  }

  /// Holds the offer that the desk has named, until the desk reports. A reader may keep a send
  /// waiting for `patience` seconds.
  wire::FromDesk offer(const wire::FromDesk& named, const PublishOptions& options, double patience,
                       const Deadline& deadline) {
    Offers& offers = source_.offers();
    offers.withdraw_all_but(named.keep());
    auto kept = snapshots_.extract(named.keep());
    Snapshot spare = snapshots_.empty() ? Snapshot() : std::move(snapshots_.begin()->second);
    snapshots_.clear();
    snapshots_.insert(std::move(kept));

    wire::ToDesk request;
    request.mutable_step();
    try {
      std::shared_ptr<const Stock> stock = live_;
      if (options.snapshot) {
        spare.take(*live_);
        stock = (snapshots_[named.offer()] = std::move(spare)).stock();
      }
      spare = {};
      offers.set(named.offer(), Offers::Stage::kHeld,
                 std::make_shared<Offer>(stock, nullptr, patience));
    } catch (const OutOfMemory& error) {
      no_memory_ = std::make_exception_ptr(OutOfMemory(std::string("publish: ") + error.what()));
      *request.mutable_step()->mutable_problem() =
          make_problem(error.what(), wire::Problem::INVALID);
    }

    bool waiting = options.keep_waiting && meeting_.rank() == 0;
    wire::FromDesk report = converse(request, [&] {
      deadline.check("rank 0 of the publisher");
      if (!waiting || options.keep_waiting()) return;
      waiting = false;
      wire::ToDesk enough;
      enough.set_enough(true);
      line_.send(enough, [&] { deadline.check("its own desk"); });
    });
    if (!options.snapshot) offers.withdraw_all_but(named.keep());
    return report;
  }

  /// Returns the message for this call, and for all later ones.
  const std::string& give_up(const std::string& reason) {
    source_.offers().withdraw_all_but(0);
    line_.hang_up();
    return broken_ = fmt::format("publish: {}; make a new Publisher on every rank", reason);
  }

  Meeting meeting_;
  double timeout_;
  bool verify_;
  std::optional<DType> dtype_;
  std::string tcp_;

  Parts tensors_;
  Buffers buffers_;
  std::shared_ptr<const Stock> live_;
  Catalogue catalogue_;
  bool listed_ = false;                          // Whether the desk has that.
  std::map<std::uint64_t, Snapshot> snapshots_;  // By offer.
  std::exception_ptr no_memory_;
  std::string broken_;

  Source source_;
  std::optional<DeskServer> desk_;
  Line line_;
};

}  // namespace
}  // namespace sync

class Publisher::State : public sync::Closable<sync::Publishing> {
  using Closable::Closable;
};

Publisher::Publisher(Parts tensors, const SyncOptions& options, const PublisherOptions& own)
    : state_(std::make_unique<State>(
          std::make_unique<sync::Publishing>(std::move(tensors), options, own))) {}
Publisher::Publisher(Publisher&&) noexcept = default;
Publisher& Publisher::operator=(Publisher&&) noexcept = default;
Publisher::~Publisher() = default;

SyncReport Publisher::publish(std::int64_t version, const PublishOptions& options) {
  const ProfilerRange range("publish");
  return state_->with("publish", [&](auto& live) { return live.publish(version, options); });
}

void Publisher::set_tensors(Parts tensors) {
  state_->with("Publisher", [&](auto& live) { live.set_tensors(std::move(tensors)); });
}

void Publisher::close() { state_->close(); }

}  // namespace shardmesh

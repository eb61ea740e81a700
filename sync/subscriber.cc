#include <future>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/runtime/profiler.h"
#include "shardmesh/sync/problem.h"
#include "shardmesh/sync/puller.h"

namespace shardmesh {
namespace sync {
namespace {

using Ask = wire::ToDesk::Ask;

constexpr double kPollSeconds = 2;
constexpr double kLeastLinger = 2;
constexpr std::chrono::milliseconds kKeeperPeriod(100);

/// What other threads may ask of a subscriber in the middle of a pull.
class Progress {
 public:
  std::optional<std::int64_t> version() const {
    const std::lock_guard lock(mutex_);
    return version_;
  }
  SubscriberStats stats() const {
    const std::lock_guard lock(mutex_);
    return stats_;
  }
  void set(std::optional<std::int64_t> version, SubscriberStats stats) {
    const std::lock_guard lock(mutex_);
    version_ = version;
    std::swap(stats_, stats);
  }

 private:
  mutable ShortMutex mutex_;
  std::optional<std::int64_t> version_;
  SubscriberStats stats_;
};

std::string choose_name(const Meeting& meeting, const SubscriberOptions& own) {
  if (own.max_scratch <= 0) fail("Subscriber: max_scratch is {}; give 1 or more", own.max_scratch);
  if (!own.name.empty()) return own.name;
  if (meeting.size() == 1)
    return fmt::format("{}-{}-{:04x}", meeting.place().host(), meeting.place().pid(),
                       random_id() >> 48U);
  if (meeting.job().empty())
    fail("Subscriber: it has {} ranks, which find each other by name; give name=", meeting.size());
  return meeting.job();
}

class Subscribing {
 public:
  Subscribing(Parts tensors, const SyncOptions& options, const SubscriberOptions& own)
      : meeting_("Subscriber", options),
        name_(choose_name(meeting_, own)),
        timeout_(options.timeout),
        verify_(options.verify),
        puller_(meeting_.place(),
                fmt::format("rank {} of the subscriber {}", meeting_.rank(), quote(name_)),
                id_of(name_) / 2 + meeting_.rank(), own.max_scratch) {
    puller_.set_tensors(std::move(tensors));
    keeper_ = std::async(std::launch::async, [this, closed = closing_.get_future()] {
      while (closed.wait_for(kKeeperPeriod) == std::future_status::timeout) {
        if (const std::unique_lock lock(pulling_, std::try_to_lock); lock) puller_.tend();
      }
    });
  }
  Subscribing(const Subscribing&) = delete;
  Subscribing& operator=(const Subscribing&) = delete;
  ~Subscribing() {
    closing_.set_value();
    keeper_.wait();
    line_.hang_up();
  }

  const std::string& name() const { return name_; }
  const std::shared_ptr<Progress>& progress() const { return progress_; }

  void set_tensors(Parts tensors, bool same_values) {
    const std::lock_guard lock(pulling_);
    puller_.set_tensors(std::move(tensors));
    if (!same_values) forget();
  }

  std::optional<std::int64_t> poll() {
    const Deadline deadline("poll", std::min(timeout_, kPollSeconds));
    try {
      const wire::FromDesk answer =
          meeting_.try_desk(ask(Ask::POLL), line_, [&] { deadline.check("the publisher"); });
      return answer.offer() != 0 ? std::optional(answer.version()) : std::nullopt;
    } catch (const Hangup&) {
      return std::nullopt;
    } catch (const Timeout&) {
      return std::nullopt;
    }
  }

  std::map<std::string, PublishedTensor> published(std::optional<double> timeout) {
    const Deadline deadline("published", timeout.value_or(timeout_));
    try {
      update_catalogue(meeting_.call_desk(ask(Ask::LIST), line_, deadline, "an offer"), deadline);
    } catch (const CommunicationError& error) {
      raise("published: ", problem_of(error));
    }
    std::map<std::string, PublishedTensor> tensors;
    const Catalogue& catalogue = published_->catalogue();
    for (int t = 0; t < catalogue.names_size(); ++t) {
      const wire::Form& form = catalogue.forms(static_cast<int>(catalogue.form_of(t)));
      tensors[catalogue.names(t)] = {shape_of(form), dtype_of(form.dtype())};
    }
    return tensors;
  }

  std::int64_t pull(const PullOptions& options) {
    const Deadline deadline("pull", options.timeout.value_or(timeout_));
    std::unique_lock lock(pulling_, std::defer_lock);
    try {
      // The keeper must run meanwhile: the publisher may need the memory back to make its offer.
      const wire::FromDesk grant = await_grant(options, deadline);
      lock.lock();
      const std::int64_t version = take_offer(grant, options, deadline);
      puller_.end();
      progress_->set(version, puller_.stats());
      return version;
    } catch (const CommunicationError& error) {
      abandon(problem_of(error));
      raise("pull: ", problem_of(error));
    } catch (const InvalidArgument& error) {
      abandon(problem_of(error));
      raise("pull: ", problem_of(error));
    } catch (const Error& error) {
      abandon(problem_of(error));
      throw;
    } catch (...) {
      abandon(make_problem("it was interrupted"));
      throw;
    }
  }

 private:
  wire::ToDesk ask(Ask::Purpose purpose) const {
    wire::ToDesk request;
    Ask& ask = *request.mutable_ask();
    ask.set_purpose(purpose);
    ask.set_name(name_);
    ask.set_rank(meeting_.rank());
    ask.set_size(meeting_.size());
    return request;
  }

  void forget() {
    offer_ = 0;
    progress_->set(std::nullopt, puller_.stats());
  }

  void update_catalogue(const wire::FromDesk& offer, const Deadline& deadline) {
    if (published_ && published_->id() == offer.catalogue_id()) return;
    const Patience patience = [&] { deadline.check("the publisher's catalogue"); };
    wire::ToDesk request;
    request.set_catalogue(true);
    try {
      const Line line = Line::dial(meeting_.desk(), meeting_.place(), patience);
      line.send(request, patience);
      auto copy = std::make_shared<const wire::Copy>(line.receive<wire::Copy>(patience));
      check_catalogue(copy->catalogue());
      published_ = std::move(copy);
    } catch (const Hangup& gone) {
      fail<CommunicationError>("rank 0 of the publisher: {}", gone.what());
    }
  }

  wire::FromDesk await_grant(const PullOptions& options, const Deadline& deadline) {
    puller_.buffers().await("Subscriber", options.streams, Access::kWrite,
                            [&] { deadline.check("the GPU's work on the tensors"); });
    wire::ToDesk request = ask(Ask::PULL);
    *request.mutable_ask()->mutable_self() = puller_.begin();
    request.mutable_ask()->set_has(options.version ? 0 : offer_);
    if (options.version) request.mutable_ask()->set_version(*options.version);
    const std::string what =
        fmt::format("{} to be offered{}",
                    options.version ? fmt::format("version {}", *options.version) : "a new version",
                    meeting_.size() > 1 ? ", and for all ranks of this subscriber to pull" : "");
    return meeting_.call_desk(request, line_, deadline, what);
  }

  std::int64_t take_offer(const wire::FromDesk& grant, const PullOptions& options,
                          const Deadline& deadline) {
    const double start = deadline.elapsed();
    forget();

    update_catalogue(grant, deadline);
    if (published_->id() != grant.catalogue_id())
      throw Timeout("the publisher changed its tensors before the reading began; pull again");
    const bool verify = grant.verify() || options.verify.value_or(verify_);
    puller_.plan(published_, grant, verify, deadline);
    finish_step(0, deadline);
    puller_.read(grant, verify, deadline);
    const double now = deadline.elapsed();
    finish_step(std::min(std::max(kLeastLinger, now - start), (deadline.seconds() - now) / 2),
                deadline);
    offer_ = grant.offer();
    return grant.version();
  }

  /// Returns when all ranks have, if the lease still holds.
  void finish_step(double linger, const Deadline& deadline) const {
    const Patience patience = [&] {
      deadline.check("the publisher, or this subscriber's other ranks");
    };
    wire::ToDesk request;
    request.mutable_step()->set_linger(linger);
    wire::FromDesk answer;
    try {
      line_.send(request, patience);
      answer = line_.receive<wire::FromDesk>(patience);
    } catch (const Hangup& gone) {
      fail<CommunicationError>("rank 0 of the publisher: {}", gone.what());
    }
    if (answer.has_problem()) raise("", answer.problem());
  }

  void abandon(const wire::Problem& problem) {
    forget();
    wire::ToDesk request;
    *request.mutable_step()->mutable_problem() = problem;
    const Line line = std::exchange(line_, {});
    try {
      if (line) line.send(request, [] { throw Hangup("it does not listen"); });
    } catch (const Hangup&) {  // NOLINT(bugprone-empty-catch): then nobody needs the reason.
    }
    line.hang_up();
    puller_.end();
  }

  Meeting meeting_;
  std::string name_;
  double timeout_;
  bool verify_;
  std::shared_ptr<Progress> progress_ = std::make_shared<Progress>();

  Line line_;
  std::shared_ptr<const wire::Copy> published_;
  std::uint64_t offer_ = 0;  // That the tensors hold.

  std::mutex pulling_;  // Keeps the keeper from the puller's feeds.
  Puller puller_;
  std::promise<void> closing_;
  std::future<void> keeper_;
};

}  // namespace
}  // namespace sync

class Subscriber::State {
 public:
  explicit State(std::unique_ptr<sync::Subscribing> made)
      : name(made->name()), progress(made->progress()), live(std::move(made)) {}

  std::string name;
  std::shared_ptr<const sync::Progress> progress;
  sync::Closable<sync::Subscribing> live;
};

Subscriber::Subscriber(Parts tensors, const SyncOptions& options, const SubscriberOptions& own)
    : state_(std::make_unique<State>(
          std::make_unique<sync::Subscribing>(std::move(tensors), options, own))) {}
Subscriber::Subscriber(Subscriber&&) noexcept = default;
Subscriber& Subscriber::operator=(Subscriber&&) noexcept = default;
Subscriber::~Subscriber() = default;

std::optional<std::int64_t> Subscriber::poll() {
  return state_->live.with("poll", [](auto& live) { return live.poll(); });
}

std::map<std::string, PublishedTensor> Subscriber::published(std::optional<double> timeout) {
  return state_->live.with("published", [&](auto& live) { return live.published(timeout); });
}

std::int64_t Subscriber::pull(const PullOptions& options) {
  const ProfilerRange range("pull");
  return state_->live.with("pull", [&](auto& live) { return live.pull(options); });
}

void Subscriber::set_tensors(Parts tensors, bool same_values) {
  state_->live.with("Subscriber",
                    [&](auto& live) { live.set_tensors(std::move(tensors), same_values); });
}

std::optional<std::int64_t> Subscriber::version() const { return state_->progress->version(); }
const std::string& Subscriber::name() const { return state_->name; }
SubscriberStats Subscriber::stats() const { return state_->progress->stats(); }
void Subscriber::close() { state_->live.close(); }

}  // namespace shardmesh

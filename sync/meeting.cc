#include "shardmesh/sync/meeting.h"

#include <filesystem>
#include <thread>

#include "shardmesh/collectives/links.h"
#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh::sync {
namespace {

/// Goes up with any change to protocol.proto that an earlier version would misread.
constexpr std::uint32_t kProtocol = 1;
const char* const kNoticeKey = "publisher";

constexpr double kInterruptPeriod = 0.05;
constexpr std::chrono::milliseconds kRetryPeriod(20);
constexpr std::chrono::milliseconds kNoticePeriod(250);

}  // namespace

Deadline::Deadline(std::string_view operation, double seconds) : seconds_(seconds) {
  if (!(seconds >= 0)) fail("{}: timeout is {}; give 0 or more seconds", operation, seconds);
}

void Deadline::check(std::string_view what) const {
  const double now = elapsed();
  if (now > seconds_) fail<Timeout>("timed out after {:g} s, waiting for {}", seconds_, what);
  if (now - checked_ < kInterruptPeriod) return;
  checked_ = now;
  check_interrupt();
}

Meeting::Meeting(std::string_view operation, const SyncOptions& options)
    : store_(options.store),
      where_(store_ ? "the store" : "the directory " + quote(options.directory)) {
  if (options.directory.empty() == !store_)
    fail("{}: give either a directory or a store, where both sides meet", operation);
  std::ignore = Deadline(operation, options.timeout);

  const std::shared_ptr<const Session> session = Session::current();
  const Client& self = session->clients()[session->self()];
  size_ = options.size.value_or(session->topology(/*with_gpus=*/false).size_of(self.job));
  rank_ = options.rank.value_or(options.size == 1 ? 0 : self.task);
  if (options.size > 1 && !options.rank)
    fail("{}: size is {}, so give this process's rank too", operation, size_);
  if (rank_ < 0 || rank_ >= size_ || size_ > limits::kDevices) {
    fail("{}: rank is {} and size is {}; give a rank from 0 to below the size", operation, rank_,
         size_);
  }
  if (session->links() != nullptr && !options.size)
    job_ = fmt::format("{}-{:08x}", self.job, static_cast<std::uint32_t>(session->links()->id()));

  if (store_) return;
  if (std::error_code error; std::filesystem::create_directories(options.directory, error), error) {
    fail("{}: cannot use {}: {}; give one that both sides can reach", operation, where_,
         error.message());
  }
  store_ = make_directory_store(options.directory);
}

void Meeting::post(const wire::Address& desk) const {
  wire::Notice notice;
  notice.set_protocol(kProtocol);
  *notice.mutable_desk() = desk;
  store_->set(kNoticeKey, notice.SerializeAsString());
}

wire::Address Meeting::read_notice() const {
  const std::optional<std::string> bytes = store_->get(kNoticeKey);
  if (!bytes) throw Hangup("none has come");
  wire::Notice notice;
  if (!notice.ParseFromString(*bytes) || notice.protocol() != kProtocol)
    throw Hangup("its notice is damaged, or is from a version of shardmesh with another protocol");
  return notice.desk();
}

wire::FromDesk Meeting::try_desk(const wire::ToDesk& request, Line& line,
                                 const Patience& patience) {
  Clock::time_point read_at = Clock::now();
  const Patience while_current = [&] {
    patience();
    if (Clock::now() - read_at < kNoticePeriod) return;
    if (read_notice().secret() != desk_.secret()) throw Hangup("it has been replaced");
    read_at = Clock::now();
  };
  try {
    const wire::Address current = read_notice();
    if (!line || current.secret() != desk_.secret()) {
      desk_ = current;
      line = Line::dial(desk_, place_, while_current);
    }
    line.send(request, while_current);
    return line.receive<wire::FromDesk>(while_current);
  } catch (...) {
    std::exchange(line, {}).hang_up();
    throw;
  }
}

wire::FromDesk Meeting::call_desk(const wire::ToDesk& request, Line& line, const Deadline& deadline,
                                  std::string_view what) {
  for (;; std::this_thread::sleep_for(kRetryPeriod)) {
    try {
      return try_desk(request, line, [&] { deadline.check(what); });
    } catch (const Hangup& gone) {
      deadline.check(fmt::format("a publisher in {}: {}", where_, gone.what()));
    }
  }
}

}  // namespace shardmesh::sync

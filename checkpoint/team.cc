#include "shardmesh/checkpoint/team.h"

#include <algorithm>
#include <set>

#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/collectives/communicator.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"

namespace shardmesh::checkpoint {

std::vector<std::int32_t> callers_of(std::string_view operation, const std::vector<Mesh>& meshes,
                                     const std::vector<int>& ranks) {
  const auto session = Session::current();
  const std::vector<std::int32_t> holders = session->processes_of(operation, meshes);
  std::set<std::int32_t> callers(holders.begin(), holders.end());
  const std::vector<std::int32_t> job = whole_jobs_of({});
  for (const int rank : ranks) {
    if (rank < 0 || rank >= std::ssize(job))
      fail("{}: ranks has {}, but this job's are 0 to {}", operation, rank, job.size() - 1);
    callers.insert(job[rank]);
  }
  if (callers.empty()) return {session->self()};
  return {callers.begin(), callers.end()};
}

std::vector<std::int32_t> whole_jobs_of(const std::vector<std::int32_t>& processes) {
  const auto session = Session::current();
  const std::vector<Client>& clients = session->clients();
  std::set<std::string_view> jobs = {clients[session->self()].job};
  for (const std::int32_t process : processes) jobs.insert(clients[process].job);
  std::vector<std::int32_t> all;
  for (std::int32_t process = 0; process < std::ssize(clients); ++process) {
    if (jobs.contains(clients[process].job)) all.push_back(process);
  }
  return all;
}

Team::Team(std::string operation, std::vector<std::int32_t> members, const std::string& path)
    : name_(std::move(operation)) {
  const std::uint64_t fingerprint = Hasher().add_text(name_).add_all(members).value();
  operation_ = std::make_shared<const Operation>(
      Operation{fingerprint, std::move(members), fmt::format("{} of {}", name_, quote_path(path))});
}

bool Team::is_member() const {
  return std::binary_search(members().begin(), members().end(), session_->self());
}

std::vector<std::string> Team::gather(const Work& work) {
  std::string own = step(work, /*share=*/false);
  if (is_alone()) return {std::move(own)};
  return std::move(results_);
}

std::string Team::broadcast(const Work& work) { return step(work, /*share=*/true); }

std::string Team::consult(const Work& work,
                          const std::function<std::string(std::vector<std::string>)>& answer) {
  std::vector<std::string> results = gather(work);
  return broadcast([&] { return is_leader() || is_alone() ? answer(std::move(results)) : ""; });
}

void Team::keep_alive() {
  if (is_alone()) return;
  constexpr double kLongestSilence = 5;
  const double seconds = std::min(session_->links()->monitor().timeout() / 4, kLongestSilence);
  if (Clock::now() - last_round_ < std::chrono::duration<double>(seconds)) return;
  if (const Report verdict = round({}, false); failed_) raise(verdict);
}

std::string Team::step(const Work& work, bool share) {
  results_.assign(members().size(), "");
  Report own{State::kDone};
  std::exception_ptr thrown;
  const auto note = [&](State state, std::string_view what) {
    if (what.starts_with(name_ + ": ")) what.remove_prefix(name_.size() + 2);
    own = {state, std::string(what.substr(0, what.find('\n')))};
    thrown = std::current_exception();
  };
  try {
    own.text = work();
  } catch (const CheckpointError& error) {
    note(State::kFiles, error.what());
    thrown = std::make_exception_ptr(CheckpointError(fmt::format("{}: {}", name_, own.text)));
  } catch (const InvalidArgument& error) {
    note(State::kInvalid, error.what());
  } catch (const Disagreement& error) {
    note(State::kDisagreement, error.what());
  } catch (const OutOfMemory& error) {
    note(State::kOutOfMemory, error.what());
  } catch (const std::exception& error) {
    note(State::kOther, error.what());
  }
  if (thrown) {
    try {
      if (!is_alone() && !failed_) round(own, share);
    } catch (const CommunicationError&) {
      // The others have an error already. This one's own says more, unless it is about files, which
      // they may have removed as they gave up.
      if (own.state == State::kFiles) throw;
      std::rethrow_exception(thrown);
    }
    std::rethrow_exception(thrown);
  }
  if (is_alone()) return own.text;

  Report verdict = round(own, share);
  while (verdict.state == State::kBusy) verdict = round({State::kDone}, share);
  if (failed_) raise(verdict);
  return verdict.text;
}

Team::Report Team::round(const Report& own, bool share) {
  const auto encode = [](const Report& report) {
    return static_cast<char>(report.state) + report.text;
  };
  const auto decode = [](const std::string& bytes) {
    return Report{static_cast<State>(bytes.at(0)), bytes.substr(1)};
  };
  Communicator& communicator = session_->communicator(members());
  const Report verdict = decode(communicator.consult(operation_, encode(own), [&](const auto& all) {
    std::vector<Report> reports;
    reports.reserve(all.size());
    for (const std::string& bytes : all) reports.push_back(decode(bytes));
    return encode(judge(std::move(reports), share));
  }));
  failed_ = verdict.state > State::kDone;
  last_round_ = Clock::now();
  return verdict;
}

Team::Report Team::judge(std::vector<Report> reports, bool share) {
  bool busy = false;
  for (std::size_t m = 0; m < reports.size(); ++m) {
    Report& report = reports[m];
    if (report.state == State::kDisagreement) return report;  // It names the ranks itself.
    if (report.state > State::kDone) {
      return {report.state,
              fmt::format("{} failed: {}", session_->name(members()[m]), report.text)};
    }
    busy |= report.state == State::kBusy;
    if (!report.text.empty()) results_[m] = std::move(report.text);  // It is sent only once.
  }
  if (busy) return {};
  return {State::kDone, share ? results_[0] : ""};
}

void Team::raise(const Report& failure) const {
  const std::string message = fmt::format("{}: {}", name_, failure.text);
  if (failure.state == State::kInvalid) throw InvalidArgument(message);
  if (failure.state == State::kOutOfMemory) throw OutOfMemory(message);
  if (failure.state == State::kDisagreement) throw Disagreement(message);
  throw CheckpointError(message);
}

}  // namespace shardmesh::checkpoint

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardmesh/collectives/operation.h"
#include "shardmesh/collectives/session.h"
#include "shardmesh/core/wait.h"

namespace shardmesh::checkpoint {

/// The processes that make a call on tensors on these meshes, ascending: their holders, and these
/// `ranks` of this job. With neither, just this process.
std::vector<std::int32_t> callers_of(std::string_view operation, const std::vector<Mesh>& meshes,
                                     const std::vector<int>& ranks);
/// All processes of this job, and of the jobs of the given ones.
std::vector<std::int32_t> whole_jobs_of(const std::vector<std::int32_t>& processes);

/// Some processes, as they go through the steps of one save or
/// load. A step that throws on one of them throws on all, and leaves the job usable.
///
/// They talk in *rounds*: each reports to the first, the leader, which answers with a verdict. A
/// step may outlast the job's timeout, because those still at work say so every few seconds.
class Team {
 public:
  using Work = std::function<std::string()>;

  Team(std::string operation, std::vector<std::int32_t> members, const std::string& path);

  const Session& session() const { return *session_; }
  const std::string& operation() const { return name_; }
  /// Ascending.
  const std::vector<std::int32_t>& members() const { return operation_->members; }
  /// One that is not does its steps alone.
  bool is_member() const;
  bool is_leader() const { return members()[0] == session_->self(); }

  /// Runs `work`, and returns when all members have. The leader gets each one's result.
  std::vector<std::string> gather(const Work& work);
  /// Likewise, but all get the leader's.
  std::string broadcast(const Work& work);
  /// Both: the leader makes one `answer` of all results, and all get it.
  std::string consult(const Work& work,
                      const std::function<std::string(std::vector<std::string>)>& answer);

  /// For long work to call often. Throws if the step has failed elsewhere.
  void keep_alive();

 private:
  enum class State : std::uint8_t {
    kBusy,
    kDone,
    kInvalid,
    kOutOfMemory,
    kFiles,
    kDisagreement,
    kOther
  };
  struct Report {
    State state = State::kBusy;
    std::string text;
  };

  bool is_alone() const { return members().size() == 1 || !is_member(); }
  std::string step(const Work& work, bool share);
  Report round(const Report& own, bool share);
  Report judge(std::vector<Report> reports, bool share);
  [[noreturn]] void raise(const Report& failure) const;

  std::shared_ptr<const Session> session_ = Session::current();
  std::string name_;
  OperationPtr operation_;
  Clock::time_point last_round_ = Clock::now();
  bool failed_ = false;               // And all members know.
  std::vector<std::string> results_;  // On the leader, by member.
};

}  // namespace shardmesh::checkpoint

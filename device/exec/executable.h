#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardmesh/device/exec/component_index.h"
#include "shardmesh/device/exec/request.h"
#include "shardmesh/device/exec/steps.h"
#include "shardmesh/device/exec/trace.h"
#include "shardmesh/device/tensor/recipe.h"

namespace shardmesh {

class Crew;

/// This process's part of a plan, for the forms of its tensors. A Binding gives it memory, and
/// `run` runs it. Once it is compiled, threads may share it.
class Executable {
 public:
  struct Options {
    PlanOptions plan;
    Pointers pointers;
    bool pools_own_gpus;  ///< As `may_pool_own_gpus` says.
  };

  /// Plans, and refuses bad arguments. It sends nothing.
  Executable(std::shared_ptr<const Session> session, std::string name,
             std::span<const Request> requests, const Options& options);
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  ~Executable();

  void compile(Binding& binding);

  const Session& session() const { return *session_; }
  const std::string& name() const { return name_; }
  /// Of its tensors; null if they have none.
  const auto& names() const { return names_; }
  Pointers pointers() const { return pointers_; }
  const Trace& trace() const { return trace_; }
  const ComponentIndex& components() const { return components_; }
  /// Null where the request gives its result.
  const Recipe* recipe(std::size_t tensor) const { return recipes_[tensor].get(); }
  /// Those that it touches.
  const std::vector<Memory>& memories() const { return memories_; }
  std::int64_t bytes_written() const { return bytes_written_; }
  /// Roughly the memory that it keeps.
  std::int64_t cost() const;

  /// Null if this process launches for a crew, whose strides it learns only in a call.
  const Steps* steps() const { return steps_ ? &*steps_ : nullptr; }
  /// Null unless this process's GPU memory is in a pool with others'.
  Crew* crew() const { return crew_.get(); }
  const Arrangement& arrangement() const { return arrangement_; }
  /// Null unless this process works with others.
  const OperationPtr& operation() const { return operation_; }
  /// Likewise. It is the one in this thread's channel.
  Communicator* communicator() const {
    return operation_ ? &session_->communicator(operation_->members) : nullptr;
  }

  /// Runs a step whose failure here would leave the peers waiting, so that it fails them too.
  template <class Step>
  void or_fail(Step step) const {
    operation_ ? communicator()->or_fail(*operation_, step) : step();
  }

 private:
  std::vector<Move> list_moves(std::span<const Request> requests);
  void add_moves(const Request& request, std::vector<Move>& moves);
  void touch(Memory memory);
  Plan plan_as_asked(const std::vector<Move>& moves, const PlanOptions& options);
  void find_members(const Plan& plan, const std::vector<Move>& moves);

  std::shared_ptr<const Session> session_;
  std::string name_;
  std::shared_ptr<const std::vector<std::string>> names_;
  Pointers pointers_;
  Trace trace_;
  ComponentIndex components_;
  std::vector<std::unique_ptr<const Recipe>> recipes_;
  std::vector<Memory> memories_;
  std::int64_t bytes_written_ = 0;

  Arrangement arrangement_;
  OperationPtr operation_;
  std::optional<Steps> steps_;
  std::unique_ptr<Crew> crew_;
};

}  // namespace shardmesh

#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <vector>

#include "shardmesh/device/exec/loan.h"

namespace shardmesh {

/// This process's role among those whose GPU memory is one pool, for one executable.
///
/// Switching between two processes' kernels takes far longer than a small copy, so the first
/// process on each GPU launches for all on it. The others only lend it their memory. Where a pool
/// spans GPUs, each launcher also lends its own to the other launchers.
///
/// Only a call that has the GPU's turn may run it.
class Crew {
 public:
  /// `pooled` is the plan that runs.
  Crew(const Executable& executable, const Plan& asked, const Plan& pooled);

  bool launches() const { return plan_.has_value(); }
  void run(const RunContext& context, const Queues& queues);

 private:
  using Seats = std::vector<direct::GpuLink::Seat>;

  /// The launcher's steps for one set of its peers' strides; and addresses, in a Transfer.
  struct Attachment {
    std::uint64_t form;
    std::vector<void*> bases;
    Steps steps;
    std::map<std::int32_t, Words> duties;
    bool in_graph = false;
  };

  void gather_posts(const RunContext& context);
  Attachment& attach(const RunContext& context, const Queues& queues);
  Steps lower(Memory gpu);
  void launch(const RunContext& context, const Queues& queues);

  const Executable& executable_;
  std::vector<std::int32_t> launchers_;
  std::vector<std::int32_t> peers_;  // That it posts to, or launches for.
  std::int64_t bytes_sent_ = 0;
  std::optional<Loan> loan_;  // Unless this is the only launcher.

  // For a launcher.
  std::optional<Plan> plan_;
  std::map<std::int32_t, Post> posts_;  // By peer; those of the current call.
  Seats seats_;
  std::list<Attachment> attachments_;  // The latest first.
};

}  // namespace shardmesh

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "shardmesh/device/exec/executable.h"
#include "shardmesh/device/exec/post.h"

namespace shardmesh {

/// This process's GPU components in one executable, as it lends them to a crew's launchers. Only a
/// call that has entered the GpuLink may use it.
class Loan {
 public:
  Loan(const Executable& executable, std::int64_t max_scratch);

  /// Exports the memory of this run, and fills in the post. A Transfer's stays exported.
  void prepare(const RunContext& context, const Queues& queues);
  /// Whether some components cannot be exported, and so go through a window.
  bool has_window() { return post_.window_bytes() > 0; }
  direct::GpuLink::Seat seat_at(std::int32_t launcher) const { return {launcher, slot_}; }
  std::span<const direct::ExportPtr> exports() const { return exports_; }
  const Words& words() { return post_.words(); }

  /// Hears from a launcher what to copy through the window, and queues that.
  void do_duties(std::int32_t launcher, const RunContext& context, const QueuePtr& queue);
  /// Lets exports that only this run needed be dropped.
  void end_run();

 private:
  struct Duties {
    Words words;
    std::vector<std::unique_ptr<Program>> programs;  // Before and after each pass; some are null.
    std::int64_t bytes = 0;
  };

  void export_all(const RunContext& context, const Queues& queues);

  const Executable& executable_;
  std::int64_t max_scratch_;
  std::vector<const ComponentIndex::Entry*> components_;
  Post post_;
  std::vector<direct::ExportPtr> exports_;
  bool exported_ = false;
  void* window_ = nullptr;
  std::size_t slot_ = 0;
  std::size_t graph_slot_ = 0;             // Once it has been captured.
  std::map<std::int32_t, Duties> duties_;  // By launcher.
  std::vector<Duties> in_graphs_;
};

}  // namespace shardmesh

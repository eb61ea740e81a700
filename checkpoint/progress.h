#pragma once

#include <cstdint>
#include <string_view>

#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/core/wait.h"

namespace shardmesh::checkpoint {

/// Tells the caller, as the options say.
void warn(const CheckpointOptions& options, const std::string& text);

/// Counts bytes for the caller's callback and for a bar on standard error, which appears once the
/// work has taken half a second and is wiped at the end. It also lets Ctrl-C through.
class Progress {
 public:
  /// `label` and `options` must outlive it. Of several processes, only one `may_draw`.
  Progress(std::string_view label, std::int64_t total, const CheckpointOptions& options,
           bool may_draw = true);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void advance(std::int64_t bytes);

 private:
  void draw(double seconds) const;

  std::string_view label_;
  std::int64_t total_;
  std::int64_t done_ = 0;
  const CheckpointOptions& options_;
  bool draws_;
  bool drawn_ = false;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_frame_;
};

}  // namespace shardmesh::checkpoint

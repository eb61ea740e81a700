#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/checkpoint/save/claims.h"
#include "shardmesh/checkpoint/save/contents.h"
#include "shardmesh/checkpoint/writer.h"

namespace shardmesh::checkpoint {

/// One process's share of one save. The members first agree on who writes what. Then the leader
/// prepares the folder, all write their files, and the leader commits. That second half needs only
/// the bytes, so it can run later, on another thread.
class Saving {
 public:
  /// The first half. It starts by waiting for the save in the background, if there is one.
  Saving(std::string_view operation, std::string directory, const State& state,
         const CheckpointOptions& options, Device& device);

  /// One that is not has nothing more to do.
  bool is_member() const { return draft_.has_value(); }
  /// The shards that this process writes, each as one window.
  std::vector<Window> own_shards() const;
  Source::Want want(const Window& window) const;
  /// Of the tensors, which it keeps alive until `drop_source`.
  Source& source() { return *claimant_.source; }
  void drop_source();

  /// The second half, in this thread's channel.
  void write(const Fetch& fetch, const CheckpointOptions& options);

 private:
  void choose_members(const State& state, const Contents& contents,
                      const CheckpointOptions& options);
  void place(const NamedTensors& tensors, const CheckpointOptions& options);
  Catalog compile(std::vector<std::string> records, const std::string& generation);

  std::string operation_;
  std::string directory_;
  std::string turn_;
  std::vector<std::int32_t> members_;
  bool is_part_ = false;  // See part.h.
  std::optional<Parts> parts_;
  Claimant claimant_;
  Agreement agreement_;
  std::optional<Draft> draft_;
};

}  // namespace shardmesh::checkpoint

#pragma once

#include <string>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/file.h"
#include "shardmesh/checkpoint/folder.h"

namespace shardmesh::checkpoint {

/// One attempt to replace a folder's checkpoint, held by the process that will write the index.
/// Unless it commits, it removes the files of its generation, whoever wrote them.
class Replacement {
 public:
  /// Locks the folder, and removes what killed saves have left there. It waits for another save's
  /// lock as long as `is_patient` says.
  explicit Replacement(const std::string& directory,
                       const std::function<bool()>& is_patient = nullptr);
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  const std::string& generation() const { return generation_; }
  /// Throws CheckpointError unless this process sees that attempt in `directory`.
  static void check_shared(const std::string& directory, const std::string& generation);

  /// The files are on the disk. Makes them the checkpoint, and removes the earlier one, which can
  /// take long: it calls `keep_alive` between files, and leaves the rest if that throws.
  void commit(const Catalog& catalog, const std::function<void()>& keep_alive);

 private:
  File prepare(const std::function<bool()>& is_patient);

  Folder folder_;
  std::string generation_ = new_generation();
  File index_;
  bool committed_ = false;
};

}  // namespace shardmesh::checkpoint

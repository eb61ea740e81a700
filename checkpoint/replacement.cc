#include "shardmesh/checkpoint/replacement.h"

#include <algorithm>
#include <set>

#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/index.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/safetensors.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/wait.h"

namespace shardmesh::checkpoint {
namespace {

/// Leaves alone the drafts of an export, which takes no lock for a single file.
std::optional<std::string_view> save_generation(const std::string& name) {
  const bool ours = name.ends_with(kSafetensorsSuffix) || name.starts_with(kIndexName);
  return ours ? generation_of(name) : std::nullopt;
}

/// They may be what fills the disk, so they go before the new files are written.
void remove_remains(const Folder& folder) {
  const std::vector<std::string> names = list_folder(folder.path());
  std::set<std::string_view> generations;
  for (const std::string& name : names) {
    if (const auto generation = save_generation(name)) generations.insert(*generation);
  }
  std::set<std::string> listed;
  if (std::binary_search(names.begin(), names.end(), kIndexName)) {
    if (generations.size() <= 1) return;  // Spares reading the index.
    try {
      for (const StoredFile& file : Catalog::open(folder.path()).files) listed.insert(file.name);
    } catch (const CheckpointError&) {
      return;  // Which files it needs is unknown.
    }
    folder.sync();  // The killed save may have renamed the index and got no further.
  }
  folder.sweep([&](const auto& name) { return save_generation(name) && !listed.contains(name); });
}

}  // namespace

Replacement::Replacement(const std::string& directory, const std::function<bool()>& is_patient)
    : folder_(directory), index_(prepare(is_patient)) {}

File Replacement::prepare(const std::function<bool()>& is_patient) {
  if (is_patient) wait_until([&] { return folder_.try_lock() || !is_patient(); });
  folder_.lock();
  remove_remains(folder_);
  return File::create(join_path(folder_.path(), draft_name(kIndexName, generation_)));
}

Replacement::~Replacement() {
  if (committed_) return;
  folder_.sweep([&](const std::string& name) { return save_generation(name) == generation_; });
}

void Replacement::check_shared(const std::string& directory, const std::string& generation) {
  try {
    File::open(join_path(directory, draft_name(kIndexName, generation)));
  } catch (const CheckpointError& error) {
    fail<CheckpointError>(
        "{} is not the folder that the first rank writes to ({}); give all ranks the same "
        "folder, on a shared file system",
        quote_path(directory), error.what());
  }
}

void Replacement::commit(const Catalog& catalog, const std::function<void()>& keep_alive) {
  // Where there are no locks, another save may have swept them away.
  for (const StoredFile& file : catalog.files) {
    const File written = File::open(join_path(folder_.path(), file.name));
    if (written.size() != file.bytes) {
      fail<CheckpointError>("{} has {} bytes, but {} were written; check the file system",
                            quote_path(written.path()), written.size(), file.bytes);
    }
  }
  index_.write(0, write_index(catalog));
  index_.sync();
  folder_.sync();
  const std::string draft = draft_name(kIndexName, generation_);
  try {
    folder_.rename(draft, kIndexName);
  } catch (const CheckpointError&) {
    // A network file system may report a failure and have renamed it nonetheless.
    committed_ = true;
    const std::vector<std::string> names = list_folder(folder_.path());
    committed_ = !std::binary_search(names.begin(), names.end(), draft);
    throw;
  }
  committed_ = true;
  folder_.sync();
  std::set<std::string_view> listed;
  for (const StoredFile& file : catalog.files) listed.insert(file.name);
  folder_.sweep([&](const std::string& name) {
    keep_alive();
    return save_generation(name) && !listed.contains(name);
  });
}

}  // namespace shardmesh::checkpoint

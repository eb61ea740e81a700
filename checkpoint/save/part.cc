#include "shardmesh/checkpoint/save/part.h"

#include <algorithm>
#include <filesystem>
#include <unordered_map>

#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/index.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/collectives/links.h"
#include "shardmesh/collectives/session.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/per_process.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

struct Turns {
  std::mutex mutex;
  std::unordered_map<std::uint64_t, std::int64_t> counts;  // By session and folder.
};

std::optional<Catalog> open_earlier(const std::string& directory) {
  try {
    return Catalog::open(join_path(directory, kIndexName));
  } catch (const CheckpointError&) {
    return std::nullopt;  // There is nothing that could be lost.
  }
}

}  // namespace

std::string next_turn(const std::string& directory) {
  const auto session = Session::current();
  if (session->links() == nullptr) return "";
  const std::uint64_t id = session->links()->id();
  std::error_code ignored;
  const std::string folder = std::filesystem::absolute(directory + '/', ignored).lexically_normal();
  auto& turns = per_process<Turns>();
  const std::lock_guard lock(turns.mutex);
  return fmt::format("{:016x}-{}", id, ++turns.counts[Hasher().add(id).add_text(folder).value()]);
}

bool was_saved_in_parts(const std::string& directory, const std::string& turn) {
  const std::optional<Catalog> earlier = open_earlier(directory);
  return earlier && earlier->parts && earlier->parts->joined && earlier->parts->save != turn;
}

std::optional<Catalog> find_other_part(std::string_view operation, const Catalog& catalog,
                                       const std::string& turn) {
  std::optional<Catalog> earlier = open_earlier(catalog.folder);
  if (!earlier) return std::nullopt;
  const auto lacking = std::ranges::find_if(
      earlier->tensors, [&](const StoredTensor& t) { return catalog.find(t.name) == nullptr; });
  if (lacking == earlier->tensors.end() && !earlier->values_file) return std::nullopt;
  if (earlier->parts && earlier->parts->save == turn) return earlier;
  fail(
      "{}: only some of the job's ranks are saving, and would erase {} from {}; have all ranks "
      "save "
      "with ranks='all', use another folder, or remove this one first",
      operation,
      lacking != earlier->tensors.end() ? "tensor " + quote(lacking->name) : "the values",
      quote_path(catalog.folder));
}

void join_parts(Catalog& catalog, Catalog other) {
  std::erase_if(other.tensors, [&](const StoredTensor& t) { return catalog.find(t.name); });
  std::unordered_map<std::size_t, std::size_t> numbers;
  for (StoredTensor& tensor : other.tensors) {
    for (StoredShard& shard : tensor.shards) {
      const auto [number, is_new] = numbers.emplace(shard.file, catalog.files.size());
      if (is_new) catalog.files.push_back(other.files[shard.file]);
      shard.file = number->second;
    }
    catalog.tensors.push_back(std::move(tensor));
  }
  catalog.sort_tensors();
  catalog.parts = {other.parts.value_or(Parts()).save, /*joined=*/true};
}

}  // namespace shardmesh::checkpoint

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

void add_lacking(Catalog& catalog, Catalog other) {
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

bool needs_other_parts(const std::string& directory, const std::string& turn,
                       const NamedViews& own) {
  const std::optional<Catalog> earlier = open_earlier(directory);
  return earlier && earlier->parts && earlier->parts->joined && earlier->parts->save != turn &&
         std::ranges::any_of(earlier->tensors, [&](auto& t) { return !own.contains(t.name); });
}

std::string join_other_parts(std::string_view operation, Catalog& catalog,
                             const std::string& turn) {
  std::optional<Catalog> earlier = open_earlier(catalog.folder);
  if (!earlier) return "";
  const std::string folder = quote_path(catalog.folder);
  const auto lacking = std::ranges::find_if(
      earlier->tensors, [&](const StoredTensor& t) { return catalog.find(t.name) == nullptr; });
  const bool lacks_tensors = lacking != earlier->tensors.end();
  if (!earlier->parts || earlier->parts->save != turn) {
    if (!lacks_tensors && !earlier->values_file) return "";
    fail(
        "{}: only some of the job's ranks are saving, and would erase {} from {}; have all ranks "
        "save with ranks='all', use another folder, or remove this one first",
        operation, lacks_tensors ? "tensor " + quote(lacking->name) : "the values", folder);
  }
  const auto replaced = std::ranges::find_if(earlier->tensors, [&](const StoredTensor& theirs) {
    const StoredTensor* own = catalog.find(theirs.name);
    return own != nullptr && !std::ranges::equal(own->shards, theirs.shards, {},
                                                 &StoredShard::checksums, &StoredShard::checksums);
  });
  if (!lacks_tensors && replaced == earlier->tensors.end()) return "";
  const std::string outcome = replaced != earlier->tensors.end()
                                  ? fmt::format("this replaces their {}", quote(replaced->name))
                                  : "for a while it held only theirs";
  if (lacks_tensors) add_lacking(catalog, std::move(*earlier));
  return fmt::format(
      "{}: other ranks have saved tensors to {} on their own, and {}; give all ranks ranks='all' "
      "to "
      "commit at one stroke",
      operation, folder, outcome);
}

}  // namespace shardmesh::checkpoint

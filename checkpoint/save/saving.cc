#include "shardmesh/checkpoint/save/saving.h"

#include <algorithm>

#include "shardmesh/checkpoint/companions.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/progress.h"
#include "shardmesh/checkpoint/replacement.h"
#include "shardmesh/checkpoint/save/background.h"
#include "shardmesh/checkpoint/save/part.h"
#include "shardmesh/checkpoint/save/record.h"
#include "shardmesh/checkpoint/state/tree.h"
#include "shardmesh/checkpoint/state/values.h"
#include "shardmesh/collectives/links.h"
#include "shardmesh/core/fail.h"

namespace shardmesh::checkpoint {
namespace {

[[noreturn]] void refuse_nothing(std::string_view operation, const std::string& directory) {
  fail("{}: there are no tensors or values, so it would only erase {}; give at least one",
       operation, quote_path(directory));
}

}  // namespace

Saving::Saving(std::string_view operation, std::string directory, const State& state,
               const CheckpointOptions& options, Device& device)
    : operation_(operation), directory_(std::move(directory)) {
  Contents contents(operation, state);
  if (contents.views.empty() && contents.values.empty() && options.ranks.empty())
    refuse_nothing(operation, directory_);
  if (!options.select.empty() || !options.rename.empty())
    fail("{}: select and rename are for reading; leave them out", operation);
  await_background_save();
  turn_ = next_turn(directory_);
  choose_members(state, contents, options);
  Team team(operation_, members_, directory_);
  if (!team.is_member()) return;

  const auto prepare = [&] {
    // First, since the others may be making copies with this process.
    const NamedTensors tensors = contents.to_tensors(operation, options.streams, device);
    throw_background_error(operation);
    check_save_path(operation, directory_);
    place(tensors, options);
    for (const StoredValue& value : contents.values) check_tensor_name(operation, value.name);
    claimant_.values = std::move(contents.values);
    Source& source = claimant_.source.emplace(operation, claimant_.tensors, options.streams);
    // Until then, what earlier exchanges deliver to a GPU may be garbage.
    if (team.session().links() != nullptr) source.await_streams();
    team.session().await_agreement();
  };
  agreement_ = agree(team, prepare, claimant_, options.check_replicas);

  std::vector<Placed> own;
  own.reserve(agreement_.own.size());
  for (const std::size_t t : agreement_.own) own.push_back(std::move(claimant_.placed[t]));
  claimant_.placed = {};
  claimant_.values = {};
  draft_.emplace(own, agreement_.replicas_differ);
  for (const std::string& warning : agreement_.warnings) warn(options, warning);
}

void Saving::choose_members(const State& state, const Contents& contents,
                            const CheckpointOptions& options) {
  members_ = callers_of(operation_, contents.meshes(), options.ranks);
  if (!options.ranks.empty()) return;
  std::vector<std::int32_t> job = whole_jobs_of(members_);
  if (!is_flat(state)) {
    members_ = std::move(job);
  } else if (members_.size() < job.size() && needs_other_parts(directory_, turn_, contents.views)) {
    members_ = std::move(job);
    parts_ = {turn_, /*joined=*/true};
  } else if (members_.size() < Session::current()->clients().size()) {
    is_part_ = true;
    if (members_.size() < job.size()) parts_ = {turn_};
  }
}

void Saving::place(const NamedTensors& tensors, const CheckpointOptions& options) {
  const auto session = Session::current();
  Catalog given;
  for (const auto& [name, tensor] : tensors) given.tensors.push_back({name, tensor.dtype()});
  for (const auto& [name, tensor] : tensors) {
    check_tensor_name(operation_, name);
    const StoredTensor& entry = given.tensors[claimant_.placed.size()];
    const DType cast = dtype_under(operation_, given, entry, options.dtype);
    claimant_.placed.push_back({name, scales_of(given, entry).empty() ? cast : entry.dtype,
                                tensor.shape(), tensor.layout(),
                                session->bind(operation_, tensor.layout().mesh())->placement});
    claimant_.tensors.push_back(tensor);
  }
}

std::vector<Window> Saving::own_shards() const {
  const std::int32_t self = Session::current()->self();
  std::vector<Window> shards;
  std::int64_t place = 0;
  for (std::size_t t = 0; t < draft_->catalog.tensors.size(); ++t) {
    const StoredTensor& tensor = draft_->catalog.tensors[t];
    for (std::size_t s = 0; s < tensor.shards.size(); ++s) {
      if (draft_->writers[tensor.shards[s].file].first != self || tensor.shard_bytes(s) == 0)
        continue;
      shards.push_back({t, s, {0, tensor.shard_bytes(s)}, place});
      place += round_up(tensor.shard_bytes(s), kWindowAlignment);
    }
  }
  return shards;
}

Source::Want Saving::want(const Window& window) const {
  const StoredTensor& stored = draft_->catalog.tensors[window.tensor];
  return {agreement_.own[window.tensor], draft_->positions[window.tensor][window.shard],
          Portion::dense(stored.ranges(window.shard), stored.dtype), window.bytes};
}

void Saving::drop_source() {
  claimant_.source.reset();
  claimant_.tensors = {};
}

void Saving::write(const Fetch& fetch, const CheckpointOptions& options) {
  Team team(operation_, members_, directory_);
  std::optional<Replacement> replacement;
  const std::string generation = team.broadcast([&] {
    if (!team.is_leader()) return std::string();
    Stopwatch waited;
    const auto is_patient = [&] {
      team.keep_alive();
      return parts_ && waited.read() < team.session().links()->monitor().timeout();
    };
    return replacement.emplace(directory_, is_patient).generation();
  });

  std::vector<std::string> records = team.gather([&] {
    Replacement::check_shared(directory_, generation);
    draft_->place_in(directory_, generation, members_);
    const std::vector<std::size_t> files = draft_->files_of(team.session().self());
    Progress progress("Saving", bytes_in_files(draft_->catalog, files), options, team.is_leader());
    write_files(draft_->catalog, files, fetch, [&](std::int64_t bytes) {
      progress.advance(bytes);
      team.keep_alive();
    });
    std::string record = record_of(draft_->catalog, files);
    draft_->catalog = {};
    return record;
  });

  const std::string warning = team.broadcast([&]() -> std::string {
    if (!team.is_leader()) return "";
    Catalog catalog = compile(std::move(records), generation);
    std::string remark = is_part_ ? join_other_parts(operation_, catalog, turn_) : "";
    replacement->commit(catalog, [&] { team.keep_alive(); });
    replacement.reset();  // Another member may be next to lock the folder.
    return remark;
  });
  if (!warning.empty()) warn(options, warning);
}

Catalog Saving::compile(std::vector<std::string> records, const std::string& generation) {
  Catalog catalog = merge_records(operation_, std::move(records));
  catalog.folder = directory_;
  catalog.values = std::move(agreement_.values);
  catalog.parts = parts_;
  if (catalog.tensors.empty() && catalog.values.empty()) refuse_nothing(operation_, directory_);
  add_ties(catalog, agreement_.ties);
  write_values(catalog, next_file_number(catalog), generation);
  return catalog;
}

}  // namespace shardmesh::checkpoint

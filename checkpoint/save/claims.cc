#include "shardmesh/checkpoint/save/claims.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "shardmesh/checkpoint/checksum.h"
#include "shardmesh/checkpoint/sameness.h"
#include "shardmesh/checkpoint/save/judge.h"
#include "shardmesh/checkpoint/state/values.h"
#include "shardmesh/checkpoint/work.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/layout/axis_roles.h"

namespace shardmesh::checkpoint {
namespace {

using calls::Claims;

/// What is compared of a replica that is larger than a chunk.
constexpr std::int64_t kSampleBytes = 4096;

std::uint64_t hash_of(const ShardRanges& ranges) {
  Hasher hasher;
  for (const std::vector<Range>& dimension : ranges) {
    hasher.add(dimension.size());
    for (const Range range : dimension) hasher.add(range.start).add(range.stop);
  }
  return hasher.value();
}

/// Checksums components, a batch of windows at a time.
class Sampler {
 public:
  Sampler(Team& team, Source& source, Claims& claims, bool in_full)
      : team_(team), source_(source), claims_(claims), in_full_(in_full) {}

  void add(std::size_t t, const DTensor& tensor) {
    Claims::Tensor& claim = *claims_.mutable_tensors(static_cast<int>(t));
    for (const DTensorForm::Component& component : tensor.form()->components) {
      const std::int64_t all = num_elements(component.form.shape) * size_of(tensor.dtype());
      if (all == 0) continue;
      const Portion portion = Portion::dense(
          tensor.layout().shard_ranges(tensor.shape(), component.position), tensor.dtype());
      claim.add_shards(hash_of(portion.ranges));
      claim.add_checksums(0);
      const std::int64_t bytes = in_full_ || all <= kChunkBytes ? all : kSampleBytes;
      for (std::int64_t at = 0; at < bytes; at += kTaskBytes) {
        const Range window{at, std::min(at + kTaskBytes, bytes)};
        if (bytes_ + window.size() > kStagedBytes) flush();
        batch_.push_back(
            {{t, component.position, portion, window}, claim.shards_size() - 1, bytes_});
        bytes_ += round_up(window.size(), kWindowAlignment);
      }
    }
  }

  void flush() {
    std::vector<const char*> data;
    data.reserve(batch_.size());
    for (const Sample& sample : batch_)
      data.push_back(source_.fetch(sample.want, sample.place, bytes_));
    source_.wait();
    std::vector<std::uint32_t> checksums(batch_.size());
    run_tasks(batch_.size(), [&](std::size_t s) {
      checksums[s] = crc32c({data[s], data[s] + batch_[s].want.bytes.size()});
    });
    for (std::size_t s = 0; s < batch_.size(); ++s) {
      Claims::Tensor& claim = *claims_.mutable_tensors(static_cast<int>(batch_[s].want.tensor));
      const int shard = batch_[s].shard;
      claim.set_checksums(shard, Hasher().add(claim.checksums(shard)).add(checksums[s]).value());
    }
    batch_.clear();
    bytes_ = 0;
    team_.keep_alive();
  }

 private:
  struct Sample {
    Source::Want want;
    int shard;
    std::int64_t place;
  };

  Team& team_;
  Source& source_;
  Claims& claims_;
  bool in_full_;
  std::vector<Sample> batch_;
  std::int64_t bytes_ = 0;
};

Claims claims_of(Team& team, Claimant& claimant, bool in_full) {
  Claims claims;
  claims.set_values(encode_values(claimant.values));
  std::unordered_map<std::uint64_t, int> meshes;
  Sampler sampler(team, *claimant.source, claims, in_full);
  const std::vector<std::size_t> firsts = first_in_same_memory(claimant.tensors);
  for (std::size_t t = 0; t < claimant.placed.size(); ++t) {
    const Placed& placed = claimant.placed[t];
    const auto [mesh, is_new] = meshes.emplace(placed.placement.hash(), claims.meshes_size());
    if (is_new) {
      const std::vector<std::int32_t> holders =
          callers_of(team.operation(), {placed.layout.mesh()}, {});
      claims.add_meshes()->set_placement(mesh->first);
      claims.mutable_meshes(mesh->second)->mutable_holders()->Add(holders.begin(), holders.end());
    }
    Claims::Tensor& claim = *claims.add_tensors();
    claim.set_name(placed.name);
    claim.set_dtype(static_cast<std::uint32_t>(placed.dtype));
    claim.mutable_shape()->Add(placed.shape.begin(), placed.shape.end());
    claim.set_mesh(mesh->second);
    claim.set_layout(placed.layout.portable_hash());
    const std::size_t first = claimant.placed[firsts[t]].dtype == placed.dtype ? firsts[t] : t;
    claim.set_same_as(has_elements_here(claimant.tensors[t]) ? static_cast<int>(first) : -1);
    // Members off the mesh may have the tensor on another.
    if (first == t && (replica_axes(placed.layout).size() > 1 ||
                       claims.meshes(mesh->second).holders_size() < std::ssize(team.members()))) {
      sampler.add(t, claimant.tensors[t]);
    }
  }
  sampler.flush();
  return claims;
}

}  // namespace

Agreement agree(Team& team, const std::function<void()>& prepare, Claimant& claimant,
                bool in_full) {
  Agreement agreement;
  calls::Verdict verdict;
  verdict.ParseFromString(team.consult(
      [&] {
        prepare();
        return claims_of(team, claimant, in_full).SerializeAsString();
      },
      [&](std::vector<std::string> all) {
        return judge(team, std::move(all), agreement).SerializeAsString();
      }));
  agreement.replicas_differ = verdict.replicas_differ();
  agreement.warnings = {verdict.warnings().begin(), verdict.warnings().end()};

  auto choice = verdict.choices().begin();
  for (std::size_t t = 0; t < claimant.placed.size(); ++t) {
    const Placed& placed = claimant.placed[t];
    while (choice != verdict.choices().end() && choice->name() < placed.name) ++choice;
    const bool is_chosen = choice == verdict.choices().end() || choice->name() != placed.name ||
                           (!choice->tied() && choice->placement() == placed.placement.hash());
    if (is_chosen && !placed.layout.mesh().is_remote()) agreement.own.push_back(t);
  }
  return agreement;
}

}  // namespace shardmesh::checkpoint

#include "shardmesh/checkpoint/load/loader.h"

#include <algorithm>
#include <map>

#include "shardmesh/checkpoint/scales.h"
#include "shardmesh/layout/axis_roles.h"
#include "shardmesh/plan/mosaic.h"

namespace shardmesh::checkpoint {
namespace {

/// Calls `visit(tensor, component, region)` with regions from a view's elements, which ascend, to
/// their offsets in local components.
template <class Visit>
void for_each_local_box(const View& view, Visit visit) {
  for (const Mosaic::Patch& patch : view.mosaic()->patches()) {
    const DTensor& tensor = view.tensors()[patch.tensor];
    for (std::size_t c = 0; !patch.fill && c < tensor.num_components(); ++c) {
      Regions met;
      for (const Region& held :
           component_regions(tensor.layout(), tensor.shape(), tensor.position(c),
                             tensor.form()->components[c].form.strides)) {
        compose(patch.region.reversed(), held, met);
      }
      Regions in_order;
      for (const Region& box : met) append_ascending(box.reversed(), in_order);
      for (const Region& box : in_order) visit(tensor, c, box.reversed());
    }
  }
}

/// The smallest box around some portions, which are not all empty.
ShardRanges hull_of(std::span<const Portion> portions) {
  ShardRanges hull(portions[0].ranges.size(), {Range{INT64_MAX, 0}});
  for (const Portion& portion : portions) {
    for (std::size_t d = 0; d < hull.size(); ++d) {
      Range& side = hull[d][0];
      for (const Range range : portion.ranges[d])
        side = {std::min(side.start, range.start), std::max(side.stop, range.stop)};
    }
  }
  return hull;
}

}  // namespace

std::int64_t Loader::bytes_of(const View& out) {
  std::int64_t elements = 0;
  if (out.mosaic()) {
    for_each_local_box(out,
                       [&](auto&, auto, const Region& box) { elements += box.num_elements(); });
  } else {
    for (const auto& component : out.tensors()[0].form()->components)
      elements += num_elements(component.form.shape);
  }
  return elements * size_of(out.dtype());
}

template <class Plan>
void Loader::add_box(const DTensor& out, std::size_t c, BoxOp copy, Plan plan,
                     std::vector<Upload>& uploads) {
  const Tensor component = out.component(c);
  char* const data = static_cast<char*>(component.data());
  const std::int64_t bytes = num_elements(copy.extent) * size_of(copy.to);
  if (starts_as_identity(out.layout(), out.position(c))) {
    copy.sources.clear();
    copy.reduction = out.layout().partial().reduction;
    staging_[turn_].copy({std::move(copy)}, data, data, component.memory());
    advance_(bytes);
  } else if (component.memory().is_gpu()) {
    uploads.push_back({plan(/*staged=*/true), {{component, std::move(copy)}}, bytes});
  } else {
    for (Read& read : plan(/*staged=*/false)) {
      read.to = data;
      reader_.add(std::move(read));
    }
  }
}

template <class Plan>
std::optional<Loader::Upload> Loader::side_by_side(const DTensor& out, Plan plan) {
  // A GPU fetches shorter runs from the host at well below the speed of the bus.
  constexpr std::int64_t kShortestRun = 1024;
  const Layout& layout = out.layout();
  const auto& components = out.form()->components;
  if (components.size() < 2 || !components[0].form.memory.is_gpu()) return std::nullopt;
  const std::int64_t bytes = bytes_of(out);
  if (bytes < kTaskBytes || !layout.partial().axes.empty() || replica_axes(layout).size() > 1)
    return std::nullopt;
  std::vector<Portion> shards;
  for (const DTensorForm::Component& component : components) {
    shards.push_back({layout.shard_ranges(out.shape(), component.position), out.dtype(),
                      component.form.strides});
  }
  const Portion staged = Portion::dense(hull_of(shards), out.dtype());
  if (staged.strides[0] * staged.ranges[0][0].size() * size_of(out.dtype()) != bytes)
    return std::nullopt;

  Upload upload{.bytes = bytes};
  for (std::size_t c = 0; c < shards.size(); ++c) {
    for (BoxOp& copy : copies_between(staged, shards[c])) {
      if (!copy.has_dense_rows() || copy.extent.back() * size_of(copy.to) < kShortestRun)
        return std::nullopt;
      upload.targets.push_back({out.component(c), std::move(copy)});
    }
  }
  const auto is_contiguous = [](const auto& part) { return part.copy.extent.size() == 1; };
  if (std::ranges::all_of(upload.targets, is_contiguous)) return std::nullopt;
  upload.reads = plan(staged);
  if (!std::ranges::all_of(upload.reads, is_contiguous)) return std::nullopt;
  return upload;
}

void Loader::add(const StoredTensor& stored, const View& out,
                 const std::shared_ptr<const Scales>& scales) {
  const DTensor& whole = out.tensors()[0];
  const auto is_cyclic = [](const Split& split) { return split.rule == SplitRule::kCyclic; };
  if (!out.mosaic() && std::ranges::any_of(whole.layout().splits(), is_cyclic)) {
    return add(stored, View({whole}, Mosaic::whole(whole.shape())),
               scales);  // Regions need no list of its ranges.
  }
  const ShardFinder finder(stored);
  const DType dtype = out.dtype();
  const auto reads_for = [&](const auto&... wanted) {
    std::vector<Read> reads = plan_reads(stored, finder, wanted...);
    for (Read& read : reads) read.scales = scales;
    return reads;
  };
  std::vector<Upload> uploads;
  if (out.mosaic()) {
    for_each_local_box(out, [&](const DTensor& tensor, std::size_t c, const Region& box) {
      const Region staged = box.to_dense();
      const auto plan = [&](bool dense) { return reads_for(dense ? staged : box, dtype); };
      add_box(tensor, c, copy_of(box.reversed().to_dense().reversed(), dtype, dtype), plan,
              uploads);
    });
  } else if (auto joined = side_by_side(whole, reads_for)) {
    uploads.push_back(std::move(*joined));
  } else {
    for (std::size_t c = 0; c < whole.num_components(); ++c) {
      const TensorForm& form = whole.form()->components[c].form;
      if (num_elements(form.shape) == 0) continue;
      const Portion held{whole.layout().shard_ranges(whole.shape(), whole.position(c)), dtype,
                         form.strides};
      const Portion staged = Portion::dense(held.ranges, dtype);
      const auto plan = [&](bool dense) { return reads_for(dense ? staged : held); };
      add_box(whole, c, copies_between(staged, held)[0], plan, uploads);
    }
  }
  add_uploads(std::move(uploads));
  if (scales) scale_bytes_ += scales->bytes();
  if (scale_bytes_ > kBatchBytes) flush();
}

void Loader::finish() {
  flush();
  for (Staging& staging : staging_) staging.wait();
}

// The components advance together, so that those cut from the same rows share their reads.
void Loader::add_uploads(std::vector<Upload> uploads) {
  if (uploads.empty()) return;
  if (!series_) series_.emplace();
  std::vector<std::shared_ptr<const Upload>> left;
  left.reserve(uploads.size());
  for (Upload& upload : uploads) left.push_back(std::make_shared<const Upload>(std::move(upload)));
  const std::int64_t step =
      std::max(kStagedBytes / std::ssize(left) / kChunkBytes, std::int64_t{1}) * kChunkBytes;
  for (std::int64_t at = 0; !left.empty(); at += step) {
    for (const auto& upload : left) {
      const Range window{at, std::min(at + step, upload->bytes)};
      if (batch_bytes_ + window.size() > kStagedBytes) flush();
      batch_.push_back({upload, window, batch_bytes_});
      batch_bytes_ += round_up(window.size(), kWindowAlignment);
    }
    std::erase_if(left, [&](const auto& u) { return u->bytes <= at + step; });
  }
}

void Loader::flush() {
  Staging& staging = staging_[turn_];
  char* buffer = staging.reserve(batch_bytes_);
  for (const Part& part : batch_) {
    reader_.add_window(part.upload->reads, part.window, buffer + part.place);
  }
  reader_.flush();
  for (const Part& part : batch_) copy_up(part, buffer);
  staging.seal();
  batch_.clear();
  batch_bytes_ = scale_bytes_ = 0;
  turn_ = 1 - turn_;
}

void Loader::copy_up(const Part& part, char* buffer) {
  std::vector<void*> bases = {buffer + part.place};
  std::map<Memory, std::vector<BoxOp>> by_gpu;
  for (const Upload::Target& target : part.upload->targets) {
    BoxOp copy = target.copy;
    copy.destinations[0].address.base = static_cast<std::int32_t>(bases.size());
    bases.push_back(target.component.data());
    append_window(copy, CopyEnd::kSource, part.window, by_gpu[target.component.memory()]);
  }
  for (auto& [gpu, copies] : by_gpu) {
    if (!copies.empty()) staging_[turn_].copy(std::move(copies), bases, gpu);
  }
}

}  // namespace shardmesh::checkpoint

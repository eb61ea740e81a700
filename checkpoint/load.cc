// load and load_into, in two steps: all read the index and check the request, then the data.

#include <algorithm>
#include <array>

#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/progress.h"
#include "shardmesh/checkpoint/reader.h"
#include "shardmesh/checkpoint/staging.h"
#include "shardmesh/checkpoint/team.h"
#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/device/tensor/overlap.h"
#include "shardmesh/layout/axis_roles.h"

namespace shardmesh {
namespace checkpoint {
namespace {

constexpr std::string_view kOperation = "load";

/// Starts an error about one tensor.
std::string subject(std::string_view name) {
  return fmt::format("{}: tensor {}", kOperation, quote(name));
}

const StoredTensor& find_tensor(const Catalog& catalog, const std::string& path,
                                const std::string& name) {
  if (const StoredTensor* found = catalog.find(name)) return *found;
  std::vector<std::string> names;
  names.reserve(catalog.tensors.size());
  for (const StoredTensor& tensor : catalog.tensors) names.push_back(tensor.name);
  // The same model is often saved with and without a prefix such as "model.".
  const auto prefixed = std::find_if(names.begin(), names.end(), [&](const std::string& other) {
    return other.ends_with('.' + name) || name.ends_with('.' + other);
  });
  const auto meant = prefixed != names.end() ? *prefixed : closest(name, names);
  fail("{}: {} has no tensor {}; {}", kOperation, quote_path(path), quote(name),
       name.find('*') != std::string::npos ? "to use patterns, give Rules"
       : meant                             ? fmt::format("did you mean {}?", quote(*meant))
                                           : "'shardmesh inspect' lists those that it has");
}

/// Fills components. The host's are read into directly. A GPU's pass through two pinned buffers,
/// one of which is read into while the other is copied up.
class Loader {
 public:
  Loader(const Session& session, const Catalog& catalog, const Queues& queues,
         const Advance& advance)
      : advance_(advance),
        reader_(catalog, advance),
        staging_{Staging(session, queues), Staging(session, queues)} {}

  void add(const StoredTensor& stored, const DTensor& out) {
    const ShardFinder finder(stored);
    std::vector<Upload> uploads;
    for (std::size_t c = 0; c < out.num_components(); ++c) {
      const Tensor component = out.component(c);
      if (component.num_bytes() == 0) continue;
      const Region region{out.layout().shard_ranges(out.shape(), out.position(c)), out.dtype(),
                          component.strides()};
      const Region dense = Region::dense(region.ranges, region.dtype);
      if (starts_as_identity(out.layout(), out.position(c))) {
        fill(component, copies_between(dense, region)[0], out.layout().partial().reduction);
      } else if (component.memory().is_gpu()) {
        uploads.push_back(
            {component, plan_reads(stored, finder, dense), copies_between(dense, region)[0]});
      } else {
        for (Read& read : plan_reads(stored, finder, region)) {
          read.to = static_cast<char*>(component.data());
          reader_.add(std::move(read));
        }
      }
    }
    add_uploads(std::move(uploads));
  }

  void finish() {
    flush();
    for (Staging& staging : staging_) staging.wait();
  }

 private:
  /// A component on a GPU, which is staged as windows of its dense form.
  struct Upload {
    Tensor component;
    std::vector<Read> reads;
    BoxOp copy;
  };
  struct Part {
    std::shared_ptr<const Upload> upload;
    Range window;
    std::int64_t place;
  };

  void fill(const Tensor& component, BoxOp op, Reduction reduction) {
    op.sources.clear();
    op.reduction = reduction;
    char* data = static_cast<char*>(component.data());
    staging_[turn_].copy({std::move(op)}, data, data, component.memory());
    advance_(component.num_bytes());
  }

  // The components advance together, so that those cut from the same rows share their reads.
  void add_uploads(std::vector<Upload> uploads) {
    if (uploads.empty()) return;
    std::vector<std::shared_ptr<const Upload>> left;
    left.reserve(uploads.size());
    for (Upload& upload : uploads)
      left.push_back(std::make_shared<const Upload>(std::move(upload)));
    const std::int64_t step =
        std::max(kBatchBytes / std::ssize(left) / kChunkBytes, std::int64_t{1}) * kChunkBytes;
    for (std::int64_t at = 0; !left.empty(); at += step) {
      for (const auto& upload : left) {
        const Range window{at, std::min(at + step, upload->component.num_bytes())};
        if (batch_bytes_ + window.size() > kBatchBytes) flush();
        batch_.push_back({upload, window, batch_bytes_});
        batch_bytes_ += round_up(window.size(), kWindowAlignment);
      }
      std::erase_if(left, [&](const auto& u) { return u->component.num_bytes() <= at + step; });
    }
  }

  void flush() {
    Staging& staging = staging_[turn_];
    char* buffer = staging.reserve(batch_bytes_);
    for (const Part& part : batch_) {
      reader_.add_window(part.upload->reads, part.window, buffer + part.place);
    }
    reader_.flush();
    for (const Part& part : batch_) {
      const Tensor& component = part.upload->component;
      std::vector<BoxOp> copies;
      append_window(part.upload->copy, End::kSource, part.window, copies);
      staging.copy(std::move(copies), buffer + part.place, static_cast<char*>(component.data()),
                   component.memory());
    }
    staging.seal();
    batch_.clear();
    batch_bytes_ = 0;
    turn_ = 1 - turn_;
  }

  const Advance& advance_;
  Reader reader_;
  std::array<Staging, 2> staging_;
  std::size_t turn_ = 0;
  std::vector<Part> batch_;
  std::int64_t batch_bytes_ = 0;
};

/// `prepare` checks the request against the catalog, and gives the tensors to fill.
NamedTensors load_with(const std::string& path, const std::vector<Mesh>& meshes,
                       const CheckpointOptions& options,
                       const std::function<NamedTensors(const Catalog&)>& prepare) {
  Team team(std::string(kOperation), meshes, 0, quote_path(path));
  Catalog catalog;
  NamedTensors outs;
  const std::string identity = team.broadcast([&] {
    check_path(kOperation, path);
    catalog = Catalog::open(path);
    outs = prepare(catalog);
    return std::to_string(catalog.identity);
  });

  team.gather([&] {
    if (identity != std::to_string(catalog.identity)) {
      fail<CheckpointError>("{} is not the checkpoint that the first rank sees; give all the same",
                            quote_path(path));
    }
    std::vector<DTensor> tensors;
    std::int64_t total = 0;
    for (const auto& entry : outs) {
      tensors.push_back(entry.second);
      for (const Tensor& component : Device::unpack(entry.second)) total += component.num_bytes();
    }
    const Queues queues = queues_for(kOperation, tensors, options.streams, Access::kWrite);
    Progress progress("Loading", total, options, team.is_leader());
    const Advance advance = [&](std::int64_t bytes) {
      progress.advance(bytes);
      team.keep_alive();
    };
    Loader loader(team.session(), catalog, queues, advance);
    for (const auto& [name, out] : outs) loader.add(*catalog.find(name), out);
    loader.finish();
    return "";
  });
  return outs;
}

NamedTensors allocate(const Catalog& catalog, const std::string& path, const NamedLayouts& layouts,
                      const CheckpointOptions& options, Device& device) {
  NamedTensors tensors;
  for (const auto& [name, layout] : layouts) {
    const StoredTensor& stored = find_tensor(catalog, path, name);
    const DType dtype = cast_dtype(kOperation, stored.dtype, options.dtype);
    layout.check_shape(subject(name), stored.shape);
    check_reducible(subject(name), dtype, layout.partial().reduction);
    tensors.emplace_hint(tensors.end(), name,
                         device.empty(stored.shape, dtype, layout, options.streams));
  }
  return tensors;
}

}  // namespace
}  // namespace checkpoint

using namespace checkpoint;  // NOLINT(google-build-using-namespace)

NamedTensors load(const std::string& path, const NamedLayouts& layouts,
                  const CheckpointOptions& options, Device& device) {
  std::vector<Mesh> meshes;
  for (const auto& entry : layouts) meshes.push_back(entry.second.mesh());
  return load_with(path, meshes, options, [&](const Catalog& catalog) {
    return allocate(catalog, path, layouts, options, device);
  });
}

NamedTensors load(const std::string& path, const Rules& rules, const CheckpointOptions& options,
                  Device& device) {
  return load_with(path, rules.meshes(), options, [&](const Catalog& catalog) {
    return allocate(catalog, path, rules.apply(kOperation, catalog.shapes()), options, device);
  });
}

void load_into(const std::string& path, const NamedTensors& outs,
               const CheckpointOptions& options) {
  std::vector<Mesh> meshes;
  std::vector<DTensor> tensors;
  for (const auto& entry : outs)
    meshes.push_back(tensors.emplace_back(entry.second).layout().mesh());
  load_with(path, meshes, options, [&](const Catalog& catalog) {
    for (const auto& [name, out] : outs) {
      const StoredTensor& stored = find_tensor(catalog, path, name);
      if (stored.shape != out.shape()) {
        fail("{} has shape {} in {}, but its destination has shape {}; make them equal",
             subject(name), to_string(stored.shape), quote_path(path), to_string(out.shape()));
      }
      if (cast_dtype(kOperation, out.dtype(), options.dtype) != out.dtype()) {
        fail("{} goes into {}, which is not the dtype given; leave dtype out", subject(name),
             shardmesh::name(out.dtype()));
      }
      check_castable(subject(name), stored.dtype, out.dtype());
    }
    try {
      check_destinations(kOperation, {}, tensors);
    } catch (const BatchError& error) {
      std::vector<std::string> names;
      for (const std::size_t t : error.tensors()) {
        names.push_back(quote(std::next(outs.begin(), static_cast<std::ptrdiff_t>(t))->first));
      }
      fail("{} (in {})", error.what(), fmt::join(names, " and "));
    }
    return outs;
  });
}

}  // namespace shardmesh

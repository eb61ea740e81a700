#include "shardmesh/kernels/sharded_call.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/lru_cache.h"
#include "shardmesh/core/text.h"
#include "shardmesh/kernels/call/device_calls.h"
#include "shardmesh/kernels/call/driver.h"
#include "shardmesh/runtime/profiler.h"

namespace shardmesh::kernels {
namespace {

/// All of some tensors but their addresses.
struct Forms {
  std::vector<std::shared_ptr<const DTensorForm>> forms;

  bool operator==(const Forms& other) const {
    return std::equal(forms.begin(), forms.end(), other.forms.begin(), other.forms.end(),
                      [](const auto& a, const auto& b) { return a == b || *a == *b; });
  }
};

struct HashForms {
  std::size_t operator()(const Forms& key) const {
    Hasher hasher;
    for (const auto& form : key.forms) hasher.add(form->hash);
    return hasher.value();
  }
};

struct Bound {
  std::vector<Memory> memories;
  std::vector<DeviceCall> calls;
};

void check_tensors(std::span<const DTensor> tensors, bool strided) {
  if (tensors.empty()) fail("launch: no tensor is given, so no device is; pass the call's buffers");
  const DTensorForm& first = *tensors[0].form();
  for (std::size_t t = 0; t < tensors.size(); ++t) {
    const DTensorForm& form = *tensors[t].form();
    if (form.layout.mesh() != first.layout.mesh() ||
        form.components.size() != first.components.size()) {
      fail("launch: tensor {} is on mesh {}, but tensor 0 is on {}; relayout them to one mesh", t,
           form.layout.mesh().summary(), first.layout.mesh().summary());
    }
    for (std::size_t c = 0; c < form.components.size(); ++c) {
      const TensorForm& part = form.components[c].form;
      if (!part.memory.is_gpu() || part.memory != first.components[c].form.memory) {
        fail("launch: tensor {} is on {}; put all the tensors on the same GPUs", t,
             part.memory.to_string());
      }
      if (!strided && !is_dense(part)) {
        fail(
            "launch: component {} of tensor {} has shape {} and strides {}, so it is not dense; "
            "relayout it, or pass its strides to the kernel and set strided",
            c, t, to_string(part.shape), to_string(part.strides));
      }
    }
  }
}

/// What the sizes of the buffers cannot tell.
void check_buffers(const KernelCall& call, std::span<const DTensor> tensors, std::size_t c) {
  const std::string& entry = call.kernel.code->entry;
  const auto wanted = std::count_if(call.parameters.begin(), call.parameters.end(), takes_buffer);
  if (wanted != std::ssize(tensors)) {
    fail("launch of {}: it takes {} buffers, but {} tensors are given; pass one for each",
         quote(entry), wanted, tensors.size());
  }
  std::size_t t = 0;
  for (const Parameter& parameter : call.parameters) {
    if (!takes_buffer(parameter)) continue;
    const TensorForm& form = tensors[t].form()->components[c].form;
    const auto* array = std::get_if<ArrayParameter>(&parameter);
    if (array != nullptr && array->bytes_to_zero > 0 &&
        (form.mutability != Mutability::kWritable || !is_dense(form))) {
      fail(
          "launch of {}: it clears tensor {}, which is read-only or strided; pass one from empty()",
          quote(entry), t);
    }
    ++t;
  }
}

void check_equal_shapes(const Shard& first, const Shard& shard) {
  for (std::size_t t = 0; t < shard.tensors.size(); ++t) {
    if (shard.tensors[t].shape == first.tensors[t].shape) continue;
    fail(
        "launch: the shards of tensor {} have shapes {} and {}, but one call has one grid and one "
        "set of scalars; build a call for each shard with ShardedCall",
        t, to_string(first.tensors[t].shape), to_string(shard.tensors[t].shape));
  }
}

}  // namespace

struct ShardedCall::State {
  Build build;
  bool strided;
  bool uniform;  // Whether every device gets the same call.
  LruCache<Forms, std::shared_ptr<const Bound>, HashForms> bound{256};

  std::shared_ptr<const Bound> bind(std::span<const DTensor> tensors) const;
};

std::shared_ptr<const Bound> ShardedCall::State::bind(std::span<const DTensor> tensors) const {
  check_tensors(tensors, strided);
  const DTensorForm& lead = *tensors[0].form();
  Bound result{memories_of(lead)};
  std::optional<Shard> first;
  for (std::size_t c = 0; c < lead.components.size(); ++c) {
    const Memory memory = lead.components[c].form.memory;
    Shard shard{{}, tensors[0].position(c), cuda_driver(memory.ordinal).facts().compute_capability};
    std::vector<std::pair<std::size_t, std::uint64_t>> buffers;
    for (const DTensor& tensor : tensors) {
      const ShardView& view = shard.tensors.emplace_back(ShardView::of(*tensor.form(), c));
      buffers.emplace_back(buffers.size(), view.span_bytes());
    }
    const auto is_empty = [](const ShardView& view) { return view.size() == 0; };
    if (uniform ? is_empty(shard.tensors.back())
                : std::all_of(shard.tensors.begin(), shard.tensors.end(), is_empty)) {
      continue;
    }
    if (uniform) check_equal_shapes(first ? *first : first.emplace(shard), shard);
    std::optional<AnyCall> call = build(shard);
    if (!call) continue;
    for_each_candidate(*call, [&](const KernelCall& each) { check_buffers(each, tensors, c); });
    result.calls.push_back({*std::move(call), c, memory, std::move(buffers)});
  }
  return std::make_shared<const Bound>(std::move(result));
}

ShardedCall::ShardedCall(Build build, bool strided)
    : state_(new State{std::move(build), strided, false}) {}

ShardedCall::ShardedCall(AnyCall call)
    : state_(new State{[call = std::move(call)](const Shard&) { return call; }, false, true}) {}

void ShardedCall::launch(std::span<const DTensor> tensors, const Streams& streams) const {
  const ProfilerRange range("launch");
  Forms key;
  key.forms.reserve(tensors.size());
  for (const DTensor& tensor : tensors) key.forms.push_back(tensor.form());
  const auto bound = state_->bound.get(key, [&] { return state_->bind(tensors); });
  launch_all(bound->calls, tensors, 0, Queues("launch", streams, bound->memories));
}

}  // namespace shardmesh::kernels

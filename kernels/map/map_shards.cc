#include "shardmesh/kernels/map_shards.h"

#include <algorithm>
#include <set>
#include <utility>

#include "shardmesh/core/fail.h"
#include "shardmesh/kernels/map/components.h"
#include "shardmesh/kernels/map/layout_choice.h"
#include "shardmesh/runtime/profiler.h"

namespace shardmesh {
namespace {

using kernels::Choice;
using kernels::Dimension;
using kernels::Signature;

constexpr std::string_view kOperation = "map_shards";

Dims select(const Dims& extents, const Signature::Operand& operand) {
  Dims shape;
  for (const std::size_t d : operand) shape.push_back(extents[d]);
  return shape;
}

bool starts_in(const Tensor& view, const Tensor& tensor) {
  const std::int64_t offset =
      reinterpret_cast<std::intptr_t>(view.data()) - reinterpret_cast<std::intptr_t>(tensor.data());
  const Range reach = tensor.form().reach();
  const std::int64_t bytes = size_of(tensor.dtype());
  return reach.start * bytes <= offset && offset < reach.stop * bytes;
}

/// Calls the function, checks what it returns, and learns from that what the rule leaves open.
class Caller {
 public:
  Caller(const WeighingFunction& function, const kernels::Rule& rule, Signature& signature)
      : function_(function), rule_(rule), signature_(signature) {}

  /// Empty until the first call.
  const std::vector<DType>& dtypes() const { return dtypes_; }

  std::vector<Tensor> operator()(const std::vector<Tensor>& inputs, Dims extents) {
    std::vector<Tensor> results = function_(inputs, shares_of(extents));
    if (results.size() != signature_.outputs.size()) {
      fail("map_shards: the function returned {} arrays, but the rule has {} outputs",
           results.size(), signature_.outputs.size());
    }
    for (std::size_t o = 0; o < results.size(); ++o) {
      check_extents(o, results[o].shape(), extents);
      check_not_reused(o, results[o], inputs);
      if (o == dtypes_.size()) dtypes_.push_back(results[o].dtype());
      if (results[o].dtype() != dtypes_[o]) {
        fail("map_shards: {} is {} on one shard and {} on another; return one dtype",
             rule_.outputs()[o].label, name(dtypes_[o]), name(results[o].dtype()));
      }
    }
    return results;
  }

 private:
  std::vector<double> shares_of(const Dims& extents) const {
    std::vector<double> shares;
    for (const Signature::Operand& output : signature_.outputs) {
      double& share = shares.emplace_back(1);
      for (std::size_t d = 0; d < extents.size(); ++d) {
        const std::int64_t all = signature_.dimensions[d].extent;
        if (all > 0 && extents[d] >= 0 && std::ranges::count(output, d) == 0)
          share *= static_cast<double>(extents[d]) / static_cast<double>(all);
      }
    }
    return shares;
  }

  void check_extents(std::size_t output, const Dims& shape, Dims& extents) {
    const auto refuse = [&](const std::string& wanted) {
      const kernels::Rule::Operand& named = rule_.outputs()[output];
      fail(
          "map_shards: the function returned shape {} for {} ({}), but the rule gives this shard "
          "{}; correct the rule",
          to_string(shape), named.label, fmt::join(named.dims, ", "), wanted);
    };
    const Signature::Operand& operand = signature_.outputs[output];
    if (shape.size() != operand.size()) refuse(fmt::format("{} dimensions", operand.size()));
    for (std::size_t d = 0; d < shape.size(); ++d) {
      std::int64_t& extent = signature_.dimensions[operand[d]].extent;
      if (extent == Dimension::kUnknown) extent = extents[operand[d]] = shape[d];
    }
    if (const Dims wanted = select(extents, operand); shape != wanted) refuse(to_string(wanted));
  }

  /// Results are not copied, so a function that writes each into one array has lost the earlier.
  void check_not_reused(std::size_t output, const Tensor& result,
                        const std::vector<Tensor>& inputs) {
    const auto holds_it = [&](const Tensor& input) { return starts_in(result, input); };
    if (result.read_only() || result.num_bytes() == 0 ||
        std::any_of(inputs.begin(), inputs.end(), holds_it) ||
        addresses_.emplace(output, result.data()).second) {
      return;
    }
    fail("map_shards: the function returned the same memory as {} of two shards; return a copy",
         rule_.outputs()[output].label);
  }

  const WeighingFunction& function_;
  const kernels::Rule& rule_;
  Signature& signature_;
  std::vector<DType> dtypes_;
  std::set<std::pair<std::size_t, const void*>> addresses_;  // Of the results, by output.
};

bool is_skipped(const Signature& signature, const Dims& extents) {
  for (std::size_t d = 0; d < extents.size(); ++d) {
    if (extents[d] == 0 && signature.dimensions[d].extent != 0) return true;
  }
  return false;
}

/// Calls the function on zeros, with one block of each split dimension.
void probe(Caller& call, const Signature& signature, const Choice& choice,
           std::span<const kernels::Given> given, Memory memory, Device& device) {
  Dims extents;
  for (std::size_t d = 0; d < choice.splits.size(); ++d) {
    const Split& split = choice.splits[d];
    const std::int64_t extent = signature.dimensions[d].extent;
    extents.push_back(split.axes.empty() ? extent : std::min(extent, split.block_of(0)));
  }
  std::vector<Tensor> zeros;
  zeros.reserve(given.size());
  for (std::size_t i = 0; i < given.size(); ++i) {
    zeros.push_back(kernels::identity_tensor(device, select(extents, signature.inputs[i]),
                                             given[i].dtype, memory, Reduction::kSum));
  }
  call(zeros, extents);
}

}  // namespace

std::vector<DTensor> map_shards(const ShardFunction& function,
                                std::span<const std::variant<DTensor, Tensor>> inputs,
                                const kernels::Rule& rule, Device& device) {
  return map_weighed_shards([&](const auto& shards, const auto&) { return function(shards); },
                            inputs, rule, device);
}

std::vector<DTensor> map_weighed_shards(const WeighingFunction& function,
                                        std::span<const std::variant<DTensor, Tensor>> inputs,
                                        const kernels::Rule& rule, Device& device) {
  const ProfilerRange range("map_shards");
  std::vector<Dims> shapes;
  std::vector<kernels::Given> given;
  std::vector<Mesh> meshes;
  for (const auto& input : inputs) {
    shapes.push_back(std::visit([](const auto& each) { return each.shape(); }, input));
    given.push_back({std::visit([](const auto& each) { return each.dtype(); }, input)});
    if (const auto* tensor = std::get_if<DTensor>(&input)) {
      given.back().may_turn = true;
      meshes.push_back(given.back().layout.emplace(tensor->layout()).mesh());
    }
  }
  Signature signature = rule.bind(kOperation, shapes);
  if (meshes.empty())
    fail("map_shards: no input is a DTensor, so there is no mesh; distribute one");
  // The outputs' dtypes are not known yet, so their reductions are costed in the first input's.
  const std::vector<kernels::Given> outputs(signature.outputs.size(), {given[0].dtype});
  const Choice choice = kernels::choose_layouts(kOperation, signature, given, outputs, meshes);
  const std::vector<DTensor> placed = kernels::place_inputs(device, inputs, choice, {});
  const std::vector<DTensorForm::Component>& places = placed[0].form()->components;

  Caller call(function, rule, signature);
  std::vector<std::vector<Tensor>> results(places.size());
  for (std::size_t c = 0; c < places.size(); ++c) {
    const Dims extents = choice.local_extents(signature, places[c].position);
    if (is_skipped(signature, extents)) continue;
    std::vector<Tensor> shards;
    shards.reserve(placed.size());
    for (const DTensor& tensor : placed) shards.push_back(tensor.component(c));
    results[c] = call(shards, extents);
  }
  if (call.dtypes().empty()) {
    const Memory memory = places.empty() ? Memory::host() : places[0].form.memory;
    probe(call, signature, choice, given, memory, device);
  }

  std::vector<DTensor> joined;
  for (std::size_t o = 0; o < signature.outputs.size(); ++o) {
    const Layout& layout = choice.outputs[o];
    const Dims shape = signature.shape(signature.outputs[o]);
    std::vector<Tensor> components;
    for (std::size_t c = 0; c < places.size(); ++c) {
      const Memory memory = places[c].form.memory;
      if (results[c].empty()) {
        components.push_back(
            kernels::identity_tensor(device, layout.shard_shape(shape, places[c].position),
                                     call.dtypes()[o], memory, layout.partial().reduction));
      } else {
        const Tensor& result = results[c][o];
        components.push_back(result.memory() == memory ? result : device.copy(result, memory));
      }
    }
    joined.push_back(device.pack(components, layout, shape, call.dtypes()[o]));
  }
  return joined;
}

}  // namespace shardmesh

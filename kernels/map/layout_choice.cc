#include "shardmesh/kernels/map/layout_choice.h"

#include <algorithm>

#include "shardmesh/collectives/session.h"
#include "shardmesh/core/lru_cache.h"
#include "shardmesh/layout/partition.h"
#include "shardmesh/plan/traffic.h"

namespace shardmesh::kernels {
namespace {

bool has(const Signature::Operand& operand, std::size_t dimension) {
  return std::find(operand.begin(), operand.end(), dimension) != operand.end();
}

struct HashMove {
  std::size_t operator()(const Move& move) const { return move.hash(); }
};

/// Compared in this order. They are floats so that sums cannot overflow.
struct Cost {
  double bytes = 0;     // Between devices.
  double elements = 0;  // On the busiest device.
  double copies = 0;

  auto operator<=>(const Cost&) const = default;
};

/// The choices on one mesh.
class Search {
 public:
  Search(std::string_view operation, const Signature& signature, std::span<const Given> inputs,
         std::span<const Given> outputs, const Mesh& mesh)
      : operation_(operation),
        signature_(signature),
        inputs_(inputs),
        outputs_(outputs),
        mesh_(mesh),
        options_(signature.dimensions.size()),
        splits_(signature.dimensions.size()) {
    for (std::size_t i = 0; i < inputs.size(); ++i) offer_splits(inputs[i], signature.inputs[i]);
    for (std::size_t o = 0; o < outputs.size(); ++o) offer_splits(outputs[o], signature.outputs[o]);
  }

  /// The choice under which nothing passes between devices, if the operands' splits make one.
  std::optional<Choice> agreement() {
    if (refused_) return std::nullopt;
    for (const Given& input : inputs_) {
      if (input.layout && !input.layout->partial().axes.empty()) return std::nullopt;
    }
    for (std::size_t d = 0; d < options_.size(); ++d) {
      if (options_[d].empty()) continue;
      if (options_[d].size() > 1 || !is_free(options_[d][0], d)) return std::nullopt;
      splits_[d] = options_[d][0];
    }
    Choice choice = current();
    for (std::size_t o = 0; o < outputs_.size(); ++o) {
      const std::optional<Layout>& wanted = outputs_[o].layout;
      if (wanted && !place_alike(*wanted, choice.outputs[o])) return std::nullopt;
    }
    return choice;
  }

  std::pair<Cost, Choice> cheapest() {
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const std::optional<Layout>& layout = inputs_[i].layout;
      if (!layout || layout->mesh() != mesh_ || layout->partial().axes.empty()) continue;
      for (const std::size_t d : signature_.inputs[i]) offer(d, {.axes = layout->partial().axes});
    }
    for (std::size_t i = 0; i < inputs_.size(); ++i)
      offer_elsewhere(inputs_[i], signature_.inputs[i]);
    visit(0);
    return *std::move(best_);
  }

 private:
  void offer_splits(const Given& given, const Signature::Operand& operand) {
    if (!given.layout) return;
    if (given.layout->mesh() != mesh_) {
      refused_ = true;
      return;
    }
    for (std::size_t d = 0; d < operand.size(); ++d) {
      const Split& split = given.layout->split(static_cast<std::int64_t>(d));
      if (!split.axes.empty() && !offer(operand[d], split)) refused_ = true;
    }
  }

  /// The axes that split a dimension which must be whole may split another instead.
  void offer_elsewhere(const Given& given, const Signature::Operand& operand) {
    if (!given.may_turn || !given.layout || given.layout->mesh() != mesh_) return;
    const auto axes_of = [&](std::size_t d) {
      return given.layout->split(static_cast<std::int64_t>(d)).axes;
    };
    std::vector<std::string> displaced;
    for (std::size_t d = 0; d < operand.size(); ++d) {
      if (signature_.dimensions[operand[d]].sharding.kind == Sharding::kWhole)
        std::ranges::copy(axes_of(d), std::back_inserter(displaced));
    }
    for (std::size_t d = 0; d < operand.size() && !displaced.empty(); ++d) {
      Split split{.axes = axes_of(d)};
      std::ranges::copy(displaced, std::back_inserter(split.axes));
      if (signature_.dimensions[operand[d]].extent > 1) offer(operand[d], split);
    }
  }

  bool offer(std::size_t dimension, const Split& split) {
    const Sharding& sharding = signature_.dimensions[dimension].sharding;
    const bool reduced = !std::all_of(signature_.outputs.begin(), signature_.outputs.end(),
                                      [&](const auto& output) { return has(output, dimension); });
    // Repeated pieces would enter a reduction twice.
    if (sharding.kind == Sharding::kWhole || (reduced && split.repeat) ||
        (sharding.contiguous && split.scatters())) {
      return false;
    }
    std::vector<Split>& options = options_[dimension];
    if (std::count(options.begin(), options.end(), split) == 0) options.push_back(split);
    return true;
  }

  /// Whether no dimension before `end` has taken one of the split's axes.
  bool is_free(const Split& split, std::size_t end) const {
    for (std::size_t d = 0; d < end; ++d) {
      const std::vector<std::string>& taken = splits_[d].axes;
      if (std::find_first_of(taken.begin(), taken.end(), split.axes.begin(), split.axes.end()) !=
          taken.end()) {
        return false;
      }
    }
    return true;
  }

  void visit(std::size_t dimension) {
    constexpr int kMostTried = 4096;  // Reached only on meshes of many axes.
    if (tried_ == kMostTried) return;
    if (dimension == splits_.size()) {
      ++tried_;
      Choice choice = current();
      const Cost cost = cost_of(choice);
      if (!best_ || cost < best_->first) best_.emplace(cost, std::move(choice));
      return;
    }
    for (const Split& split : options_[dimension]) {
      if (!is_free(split, dimension)) continue;
      splits_[dimension] = split;
      visit(dimension + 1);
    }
    splits_[dimension] = {};
    visit(dimension + 1);
  }

  Layout layout_of(const Signature::Operand& operand, bool is_output) const {
    if (mesh_.is_single_device()) return Layout::on_single_device(mesh_);
    std::vector<Split> splits;
    for (const std::size_t d : operand) splits.push_back(splits_[d]);
    Partial partial;
    for (std::size_t d = 0; is_output && d < splits_.size(); ++d) {
      if (splits_[d].axes.empty() || has(operand, d)) continue;
      partial.axes.insert(partial.axes.end(), splits_[d].axes.begin(), splits_[d].axes.end());
      partial.reduction = signature_.dimensions[d].sharding.reduction;
    }
    return {std::move(splits), mesh_, std::move(partial)};
  }

  Choice current() const {
    Choice choice{mesh_, splits_};
    for (const auto& input : signature_.inputs) choice.inputs.push_back(layout_of(input, false));
    for (const auto& output : signature_.outputs) choice.outputs.push_back(layout_of(output, true));
    return choice;
  }

  /// Adds the cost of taking an operand from one layout to another.
  void add_move(const Signature::Operand& operand, DType dtype, const Layout& from,
                const Layout& to, Cost& cost) const {
    // Counting covers the whole mesh, and a loop asks about the same moves again and again.
    static auto* const counted = new LruCache<Move, std::int64_t, HashMove>(4096);
    if (place_alike(from, to)) return;
    const std::shared_ptr<const Session> session = Session::current();
    Move move{signature_.shape(operand),
              {dtype, from, session->bind(operation_, from.mesh())->placement},
              {dtype, to, session->bind(operation_, to.mesh())->placement}};
    std::replace(move.shape.begin(), move.shape.end(), Dimension::kUnknown, std::int64_t{1});
    const std::int64_t bytes =
        counted->get(move, [&] { return count_traffic(move).total_bytes(); });
    cost.bytes += static_cast<double>(bytes);
    ++cost.copies;
  }

  Cost cost_of(const Choice& choice) const {
    Cost cost{.elements = 1};
    for (std::size_t d = 0; d < splits_.size(); ++d) {
      const std::int64_t extent = std::max<std::int64_t>(signature_.dimensions[d].extent, 0);
      const std::int64_t most = Partition(mesh_, splits_[d], extent).size_bound();
      cost.elements *= static_cast<double>(std::max<std::int64_t>(most, 1));
    }
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      const Given& input = inputs_[i];
      if (!input.layout) continue;
      add_move(signature_.inputs[i], input.dtype, *input.layout, choice.inputs[i], cost);
    }
    for (std::size_t o = 0; o < outputs_.size(); ++o) {
      const Layout& from = choice.outputs[o];
      if (!outputs_[o].layout && from.partial().axes.empty()) continue;
      const Layout to = outputs_[o].layout ? *outputs_[o].layout : Layout(from.splits(), mesh_);
      add_move(signature_.outputs[o], outputs_[o].dtype, from, to, cost);
    }
    return cost;
  }

  std::string_view operation_;
  const Signature& signature_;
  std::span<const Given> inputs_;
  std::span<const Given> outputs_;
  const Mesh& mesh_;
  std::vector<std::vector<Split>> options_;  // By dimension, besides leaving it whole.
  bool refused_ = false;                     // Whether some operand cannot stay as it is.
  std::vector<Split> splits_;
  int tried_ = 0;
  std::optional<std::pair<Cost, Choice>> best_;
};

}  // namespace

Dims Choice::local_extents(const Signature& signature, std::int64_t position) const {
  Dims extents;
  for (std::size_t d = 0; d < splits.size(); ++d) {
    extents.push_back(signature.dimensions[d].extent);
    if (splits[d].axes.empty()) continue;
    const Partition partition(mesh, splits[d], extents.back());
    extents.back() = partition.piece_size(partition.piece_of(position));
  }
  return extents;
}

Choice choose_layouts(std::string_view operation, const Signature& signature,
                      std::span<const Given> inputs, std::span<const Given> outputs,
                      std::span<const Mesh> meshes) {
  std::optional<std::pair<Cost, Choice>> best;
  for (auto mesh = meshes.begin(); mesh != meshes.end(); ++mesh) {
    if (std::find(meshes.begin(), mesh, *mesh) != mesh) continue;
    Search search(operation, signature, inputs, outputs, *mesh);
    if (std::optional<Choice> agreed = search.agreement()) return *std::move(agreed);
    std::pair<Cost, Choice> found = search.cheapest();
    if (!best || found.first < best->first) best = std::move(found);
  }
  return std::move(best.value().second);
}

bool place_alike(const Layout& a, const Layout& b) {
  return a.mesh() == b.mesh() && a.splits() == b.splits() && a.partial() == b.partial();
}

std::vector<DTensor> place_inputs(Device& device,
                                  std::span<const std::variant<DTensor, Tensor>> inputs,
                                  const Choice& choice, const Streams& streams) {
  const RelayoutOptions options{.streams = streams};
  std::vector<DTensor> placed;
  std::vector<std::size_t> moving;
  std::vector<DTensor> sources;
  std::vector<Layout> layouts;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto* whole = std::get_if<Tensor>(&inputs[i]);
    placed.push_back(whole != nullptr ? device.distribute(*whole, choice.inputs[i], options)
                                      : std::get<DTensor>(inputs[i]));
    if (place_alike(placed[i].layout(), choice.inputs[i])) continue;
    moving.push_back(i);
    sources.push_back(placed[i]);
    layouts.push_back(choice.inputs[i]);
  }
  if (moving.empty()) return placed;
  const std::vector<DTensor> moved = device.relayout(sources, layouts, options);
  for (std::size_t k = 0; k < moving.size(); ++k) placed[moving[k]] = moved[k];
  return placed;
}

}  // namespace shardmesh::kernels

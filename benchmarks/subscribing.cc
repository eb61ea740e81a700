// Plans subscribers' readings for jobs too large to start. publish.py runs it as
//   subscribing_benchmark planning | deepseek RANKS_OF_A_SERVER

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <string>
#include <vector>

#include "shardmesh/sync/catalogue/reading.h"

namespace shardmesh::sync {
namespace {

constexpr int kGpusPerHost = 8;

struct Weight {
  Dims shape;
  int split;        ///< The dimension that tensor parallelism cuts, or -1.
  int expert = -1;  ///< Its number in its layer.
};
using Model = std::map<std::string, Weight>;

void add_mlp(Model& model, const std::string& name, std::int64_t width, std::int64_t inner,
             int expert = -1) {
  model[name + ".gate_proj.weight"] = model[name + ".up_proj.weight"] = {{inner, width}, 0, expert};
  model[name + ".down_proj.weight"] = {{width, inner}, 1, expert};
}

/// Qwen3-30B-A3B has 18,867 tensors.
Model qwen3_moe() {
  Model model = {{"model.embed_tokens.weight", {{151936, 2048}, 0}},
                 {"lm_head.weight", {{151936, 2048}, 0}},
                 {"model.norm.weight", {{2048}, -1}}};
  const Model each = {
      {"self_attn.q_proj", {{4096, 2048}, 0}}, {"self_attn.k_proj", {{512, 2048}, 0}},
      {"self_attn.v_proj", {{512, 2048}, 0}},  {"self_attn.o_proj", {{2048, 4096}, 1}},
      {"self_attn.q_norm", {{128}, -1}},       {"self_attn.k_norm", {{128}, -1}},
      {"input_layernorm", {{2048}, -1}},       {"post_attention_layernorm", {{2048}, -1}},
      {"mlp.gate", {{128, 2048}, -1}}};
  for (int layer = 0; layer < 48; ++layer) {
    for (const auto& [name, weight] : each)
      model[fmt::format("model.layers.{}.{}.weight", layer, name)] = weight;
    for (int e = 0; e < 128; ++e)
      add_mlp(model, fmt::format("model.layers.{}.mlp.experts.{}", layer, e), 2048, 768, e);
  }
  return model;
}

Model deepseek_v3() {
  constexpr std::int64_t kWidth = 7168;
  Model model = {
      {"embed", {{129280, kWidth}, 0}}, {"head", {{129280, kWidth}, 0}}, {"norm", {{kWidth}, -1}}};
  const Model each = {
      {"q_a", {{1536, kWidth}, -1}}, {"q_b", {{24576, 1536}, 0}}, {"kv_a", {{576, kWidth}, -1}},
      {"kv_b", {{32768, 512}, 0}},   {"o", {{kWidth, 16384}, 1}}, {"q_norm", {{1536}, -1}},
      {"kv_norm", {{512}, -1}},      {"norm1", {{kWidth}, -1}},   {"norm2", {{kWidth}, -1}}};
  for (int layer = 0; layer < 61; ++layer) {
    for (const auto& [name, weight] : each) model[fmt::format("{}.{}", layer, name)] = weight;
    add_mlp(model, fmt::format("{}.mlp", layer), kWidth, layer < 3 ? 18432 : 2048);
    if (layer < 3) continue;
    model[fmt::format("{}.router", layer)] = {{256, kWidth}, -1};
    for (int e = 0; e < 256; ++e)
      add_mlp(model, fmt::format("{}.experts.{}", layer, e), kWidth, 2048, e);
  }
  return model;
}

/// Piece `index` of `count` along a dimension, which may be -1 for none.
Holding hold(const std::string& name, const Weight& weight, int dim, int index, int count) {
  Piece piece{.dtype = DType::kBFloat16};
  for (const std::int64_t size : weight.shape) piece.extent.push_back({0, size});
  if (dim >= 0) {
    const std::int64_t step = ceil_div(weight.shape[dim], count);
    piece.extent[dim] = intersect(piece.extent[dim], {index * step, (index + 1) * step});
    if (piece.extent[dim].empty()) return {name, weight.shape, piece.dtype};
  }
  return {name, weight.shape, piece.dtype, {piece}};
}

std::string host_of(std::string_view job, int rank) {
  return fmt::format("{}{}", job, rank / kGpusPerHost);
}

Catalogue list(const std::vector<Holding>& holdings, const std::string& host) {
  wire::Shelf shelf;
  shelf.mutable_address()->mutable_place()->set_host(host);
  return catalogue_of(holdings, shelf);
}

/// FSDP cuts the rows of every tensor, except that `by_expert` deals whole experts out.
std::vector<Catalogue> trainers(const Model& model, int size, bool by_expert) {
  std::vector<Catalogue> ranks;
  for (int rank = 0; rank < size; ++rank) {
    std::vector<Holding> holdings;
    for (const auto& [name, weight] : model) {
      const bool is_dealt = by_expert && weight.expert >= 0;
      if (!is_dealt || weight.expert % size == rank)
        holdings.push_back(hold(name, weight, is_dealt ? -1 : 0, rank, size));
    }
    ranks.push_back(list(holdings, host_of("trainer", rank)));
  }
  return ranks;
}

/// Tensor parallelism within a host. Whole experts are dealt out among `experts` ranks, unless
/// that is 0.
std::vector<Want> server(const Model& model, int rank, int experts) {
  std::vector<Want> wants;
  for (const auto& [name, weight] : model) {
    const bool is_dealt = experts > 0 && weight.expert >= 0;
    if (!is_dealt || weight.expert % experts == rank % experts)
      wants.push_back(
          {hold(name, weight, is_dealt ? -1 : weight.split, rank % kGpusPerHost, kGpusPerHost)});
  }
  return wants;
}

template <class Work>
std::vector<double> sorted_seconds(Work work) {
  std::vector<double> times;
  for (int i = 0; i < 5; ++i) {
    const auto start = std::chrono::steady_clock::now();
    work();
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times;
}

/// The median and worst seconds from the catalogue's bytes to those of all orders; the median for
/// the publisher's merge; the tensors; and the boxes.
void time_planning() {
  const Model model = qwen3_moe();
  const std::vector<Catalogue> ranks = trainers(model, 256, /*by_expert=*/false);
  std::string bytes;
  const auto merging = sorted_seconds([&] { bytes = merge(ranks).SerializeAsString(); });
  const std::vector<Want> wants = server(model, 3, 0);
  std::int64_t boxes = 0;
  const auto planning = sorted_seconds([&] {
    Catalogue catalogue;
    catalogue.ParseFromString(bytes);
    check_catalogue(catalogue);
    const Reading reading =
        plan_reading(wants, std::vector<const Catalogue*>{&catalogue}, {"server0"});
    boxes = 0;
    for (const Errand& errand : reading.errands) {
      const wire::Order order = reading.order_for(errand);
      if (order.SerializeAsString().empty()) throw Error("an order is empty");
      for (const auto& group : order.groups())
        boxes += std::int64_t{group.tensors_size()} * group.num_boxes();
    }
  });
  fmt::print("{} {} {} {} {}\n", planning[2], planning[4], merging[2], model.size(), boxes);
}

/// A link is one direction of one host's connection to the network. Prints the bytes on the
/// busiest link; the least that any way could put on it; and the whole model's.
void count_deepseek(int experts) {
  constexpr int kSize = 128;
  const Model model = deepseek_v3();
  const Catalogue published = merge(trainers(model, kSize, /*by_expert=*/true));
  std::map<std::string, std::int64_t> links;
  std::vector<Catalogue> neighbours;
  std::int64_t needed_by_host = 0;
  for (int rank = 0; rank < kSize; ++rank) {
    if (rank % kGpusPerHost == 0) neighbours.clear();
    std::vector<const Catalogue*> catalogues = {&published};
    for (const Catalogue& neighbour : neighbours) catalogues.push_back(&neighbour);
    const std::vector<Want> wants = server(model, rank, experts);
    const std::string host = host_of("server", rank);
    const Reading reading =
        plan_reading(wants, catalogues, {host, static_cast<std::uint64_t>(rank)});
    for (const Errand& errand : reading.errands) {
      if (errand.catalogue > 0) continue;
      links[host] += reading.bytes_of(errand);
      links[published.shelves(errand.shelf).address().place().host()] += reading.bytes_of(errand);
    }
    std::vector<Holding> held;
    held.reserve(wants.size());
    for (const Want& want : wants) held.push_back(want.holding);
    neighbours.push_back(list(held, host));
  }
  std::int64_t all = 0;
  for (const auto& [name, weight] : model) {
    const std::int64_t bytes = 2 * num_elements(weight.shape);
    all += bytes;
    if (weight.expert < 0 || weight.expert % experts < kGpusPerHost) needed_by_host += bytes;
  }
  std::int64_t busiest = 0;
  for (const auto& link : links) busiest = std::max(busiest, link.second);
  fmt::print("{} {} {}\n", busiest, needed_by_host, all);
}

}  // namespace
}  // namespace shardmesh::sync

int main(int argc, char** argv) try {
  if (argc == 3 && std::string(argv[1]) == "deepseek") {
    shardmesh::sync::count_deepseek(std::stoi(argv[2]));
  } else {
    shardmesh::sync::time_planning();
  }
} catch (const std::exception& error) {
  std::fputs(error.what(), stderr);
  return 1;
}

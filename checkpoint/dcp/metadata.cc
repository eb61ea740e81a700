#include "shardmesh/checkpoint/dcp/metadata.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "shardmesh/checkpoint/dcp/pickle.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint::dcp {
namespace {

/// Where each chunk or value is, by its name and its offsets.
using Places = std::unordered_map<std::string_view, std::map<Dims, Pickled>>;

std::string_view name_in(const Pickled& text) {
  check_tensor_name("name", text.text());
  return text.text();
}

Places read_places(const Pickled& root) {
  Places places;
  for (const auto& [index, info] : root.get("storage_data").entries()) {
    const std::optional<Pickled> offset = index.find("offset");
    places[name_in(index.get("fqn"))].emplace(offset ? offset->counts() : Dims(), info);
  }
  return places;
}

/// PyTorch turns a dict's keys into text, so an integer is an index of a list.
std::unordered_map<std::string_view, Pickled> read_paths(const Pickled& root) {
  std::unordered_map<std::string_view, Pickled> paths;
  const std::optional<Pickled> data = root.find("planner_data");
  if (!data || data->kind() != Pickle::Kind::kDict) return paths;
  for (const auto& [name, path] : data->entries()) {
    if (name.kind() == Pickle::Kind::kText && path.kind() == Pickle::Kind::kTuple &&
        path.size() <= limits::kStateDepth) {
      paths.emplace(name_in(name), path);
    }
  }
  return paths;
}

Path to_path(const Pickled& steps) {
  Path path;
  for (std::size_t s = 0; s < steps.size(); ++s) {
    path.push_back(steps[s].kind() == Pickle::Kind::kInteger
                       ? Step{Step::Kind::kList, std::to_string(steps[s].count())}
                       : Step{Step::Kind::kText, std::string(name_in(steps[s]))});
  }
  return path;
}

/// Empty if there is none.
std::string describe_transform(const Pickled& info) {
  const std::optional<Pickled> transforms = info.find("transform_descriptors");
  if (!transforms || transforms->size() == 0) return "";
  return fmt::format("it was written through the transform {}; save it without that extension",
                     quote((*transforms)[0].text()));
}

Dims numbers_of_pieces(const StoredTensor& tensor, const Chunk& chunk) {
  Dims numbers;
  for (std::size_t d = 0; d < tensor.grid.size(); ++d) {
    const auto start_of = [](const std::vector<Range>& piece) { return piece[0].start; };
    numbers.push_back(std::ranges::lower_bound(tensor.grid[d], chunk.start[d], {}, start_of) -
                      tensor.grid[d].begin());
  }
  return numbers;
}

void arrange(std::vector<Chunk> chunks, StoredTensor& tensor) {
  for (const Chunk& chunk : chunks) {
    if (chunk.start.size() != tensor.shape.size() || chunk.shape.size() != tensor.shape.size())
      fail("a chunk has another rank than its shape {}", to_string(tensor.shape));
  }
  std::size_t cells = 1;
  for (std::size_t d = 0; d < tensor.shape.size(); ++d) {
    std::set<std::pair<std::int64_t, std::int64_t>> spans;
    for (const Chunk& chunk : chunks) spans.emplace(chunk.start[d], chunk.shape[d]);
    Pieces& pieces = tensor.grid[d] = {};
    std::int64_t end = 0;
    for (const auto& [start, size] : spans) {
      if (start < end) fail("its chunks do not form a grid, in dimension {}", d);
      if (start > end || size > tensor.shape[d] - start) break;
      pieces.push_back({{start, end = start + size}});
    }
    if (end != tensor.shape[d] || pieces.size() < spans.size())
      fail("its chunks do not fit its size {} of dimension {}, from index {}", tensor.shape[d], d,
           end);
    cells = std::min(cells * pieces.size(), chunks.size() + 1);
  }
  std::map<Dims, StoredShard> shards;  // In row-major order.
  for (Chunk& chunk : chunks)
    shards.emplace(numbers_of_pieces(tensor, chunk), std::move(chunk.shard));
  if (shards.size() != cells) fail("its chunks do not cover it");
  tensor.shards.clear();
  for (auto& entry : shards) tensor.shards.push_back(std::move(entry.second));
}

}  // namespace

void Metadata::add(std::string pickle, std::size_t first_file) {
  const Pickle parsed(std::move(pickle));
  const Pickled root = parsed.root();
  if (root.name() != "Metadata") fail("it is not the metadata of torch.distributed.checkpoint");
  Places places = read_places(root);
  const auto paths = read_paths(root);
  const auto to_shard = [&](const Pickled& info) {
    const std::string_view file = name_in(info.get("relative_path"));
    check_inside_folder(file);
    const auto [number, is_new] = file_numbers.emplace(file, first_file + files.size());
    if (is_new) files.emplace_back(file);
    return StoredShard{number->second, info.get("offset").count(), {}, info.get("length").count()};
  };

  for (const auto& [key, item] : root.get("state_dict_metadata").entries()) {
    const std::string_view name = name_in(key);
    // Each place is taken once, so chunks that are shared among names cost nothing.
    std::map<Dims, Pickled> own = std::move(places[name]);
    places.erase(name);
    if (item.name() == "BytesStorageMetadata") {
      if (own.empty()) continue;  // Another rank's file has it.
      const auto path = paths.find(name);
      values.push_back({.name = std::string(name),
                        .path = path != paths.end() ? to_path(path->second) : Path(),
                        .archive = to_shard(own.begin()->second),
                        .problem = describe_transform(own.begin()->second)});
      continue;
    }
    const Pickled properties = item.get("properties");
    const bool has_fields = properties.state().kind() == Pickle::Kind::kDict;
    const Listed form{std::string((has_fields ? properties.get("dtype") : properties.state()[0])
                                      .name()
                                      .substr(0, limits::kNameBytes)),
                      item.get("size").counts()};
    Listed& tensor = tensors.try_emplace(std::string(name), form).first->second;
    if (tensor.dtype != form.dtype || tensor.shape != form.shape)
      tensor.problem = "the ranks saved it with different shapes or dtypes";
    const Pickled chunks = item.get("chunks");
    for (std::size_t c = 0; c < chunks.size() && !own.empty(); ++c) {
      Chunk chunk{chunks[c].get("offsets").counts(), chunks[c].get("sizes").counts()};
      if (std::ranges::count(chunk.shape, 0) > 0) continue;
      const auto place = own.extract(chunk.start);
      if (!place) continue;
      chunk.shard = to_shard(place.mapped());
      if (tensor.problem.empty()) tensor.problem = describe_transform(place.mapped());
      tensor.chunks.push_back(std::move(chunk));
    }
  }
}

StoredTensor to_stored(const std::string& name, Listed listed) {
  check_shape("shape", listed.shape, DType::kUInt8);
  StoredTensor tensor = StoredTensor::whole(name, DType::kUInt8, listed.shape, {});
  try {
    tensor.dtype = parse_dtype(listed.dtype);
    check_shape("shape", tensor.shape, tensor.dtype);
    if (!listed.problem.empty()) fail("{}", listed.problem);
    if (num_elements(tensor.shape) > 0) arrange(std::move(listed.chunks), tensor);
  } catch (const InvalidArgument& error) {
    tensor = StoredTensor::whole(name, DType::kUInt8, listed.shape, {});
    tensor.foreign = {listed.dtype, 0, error.what()};
  }
  return tensor;
}

}  // namespace shardmesh::checkpoint::dcp

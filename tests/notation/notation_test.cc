#include "shardmesh/notation/notation.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "shardmesh/notation/foreign.h"
#include "shardmesh/notation/torch.h"
#include "shardmesh/picture/picture.h"
#include "shardmesh/tests/support/support.h"

namespace shardmesh {
namespace {

using Json = nlohmann::ordered_json;
using testing::error_of;

constexpr std::array kAll = {Notation::kTensorFlow, Notation::kShort, Notation::kProto,
                             Notation::kJson,       Notation::kTorch, Notation::kJax,
                             Notation::kHlo,        Notation::kShardy};

std::vector<Json> rows_of(const std::string& file, std::size_t expected) {
  std::ifstream in(SHARDMESH_TEST_DATA "/" + file);
  std::vector<Json> rows;
  for (std::string line; std::getline(in, line);) rows.push_back(Json::parse(line));
  EXPECT_EQ(rows.size(), expected) << file;
  return rows;
}

NotationContext context_of(const Json& row) {
  std::vector<MeshAxis> axes;
  for (const auto& item : row["mesh"].items()) axes.push_back({item.key(), item.value()});
  return {.mesh = row.contains("device_ids") ? foreign::numbered_mesh(axes, row["device_ids"])
                                             : Mesh::local(axes),
          .shape = row["shape"].get<Dims>()};
}

Layout recorded_layout(const Json& sharding, const NotationContext& context) {
  std::vector<Split> splits;
  for (const Json& axes : sharding) splits.push_back({.axes = axes});
  return {splits, foreign::need_mesh("test", context)};
}

/// What each device holds, by device number.
std::vector<ShardRanges> holdings(const Layout& layout, const Dims& shape) {
  const Dims numbers = device_numbers(layout.mesh());
  std::vector<ShardRanges> held(*std::max_element(numbers.begin(), numbers.end()) + 1);
  for (std::int64_t p = 0; p < std::ssize(numbers); ++p) {
    held[numbers[p]] = layout.shard_ranges(shape, p);
  }
  return held;
}

std::vector<ShardRanges> recorded_holdings(const Json& row) {
  std::vector<ShardRanges> held;
  for (const Json& device : row["devices"]) {
    held.emplace_back();
    for (const Json& dim : device["ranges"]) {
      held.back().emplace_back();
      for (const Json& range : dim) held.back().back().push_back({range[0], range[1]});
    }
  }
  return held;
}

std::string placements_text(const Json& placements) {
  std::string text;
  for (const Json& placement : placements) {
    text += (text.empty() ? "" : ", ") + placement.get<std::string>();
  }
  return '(' + text + (placements.size() == 1 ? ",)" : ")");
}

/// The pending axes that matter.
std::set<std::string> pending_axes(const Layout& layout) {
  std::set<std::string> axes;
  for (const std::string& axis : layout.partial().axes) {
    if (layout.mesh().dim_size(axis) > 1) axes.insert(axis);
  }
  return axes;
}

/// Each notation either refuses the layout or reads back one that places the same data.
/// Returns those that took it.
std::set<Notation> expect_round_trips(const Layout& layout, const Dims& shape) {
  const NotationContext context{.mesh = layout.mesh(), .shape = shape};
  std::set<Notation> taken;
  for (const Notation notation : kAll) {
    std::string text;
    const std::string refusal = error_of([&] { text = write_layout(layout, notation, context); });
    SCOPED_TRACE(layout.to_short_string() + " on " + to_string(shape) + " as " + text);
    if (!refusal.empty()) {
      EXPECT_NE(refusal.find("cannot express"), std::string::npos) << refusal;
      continue;
    }
    taken.insert(notation);
    EXPECT_EQ(classify(text).notation, notation);
    const Layout back = read_layout(text, context);
    if (notation <= Notation::kJson) {
      EXPECT_EQ(back, layout);
    }
    for (std::int64_t p = 0; p < layout.mesh().num_positions(); ++p) {
      EXPECT_EQ(back.shard_ranges(shape, p), layout.shard_ranges(shape, p));
    }
    EXPECT_EQ(pending_axes(back), pending_axes(layout));
    if (!pending_axes(layout).empty()) {
      EXPECT_EQ(back.partial().reduction, layout.partial().reduction);
    }
  }
  return taken;
}

TEST(NotationTest, ReadsAndWritesWhatJaxRecorded) {
  for (const Json& row : rows_of("peers/jax_shards.jsonl", 200)) {
    SCOPED_TRACE(row["id"].dump());
    const NotationContext context = context_of(row);
    NotationContext by_device = context;
    by_device.numbering = Numbering::kDevices;
    const Layout layout = recorded_layout(row["sharding"], context);
    const Dims shape = row["shape"];
    const std::string hlo = row["hlo_sharding"];
    const std::string hlo_by_id = row["hlo_sharding_by_id"];
    const std::string sharding = row["sdy_sharding"];
    std::string spec = row["partition_spec"].dump();
    for (std::size_t at = 0; (at = spec.find("null")) != std::string::npos;) {
      spec.replace(at, 4, "None");
    }

    EXPECT_EQ(read_layout("P(" + spec.substr(1, spec.size() - 2) + ")", context), layout);
    EXPECT_EQ(read_layout(sharding, context), layout);
    EXPECT_EQ(holdings(layout, shape), recorded_holdings(row));
    EXPECT_EQ(holdings(read_layout(hlo, context), shape), recorded_holdings(row));
    EXPECT_EQ(holdings(read_layout(hlo_by_id, by_device), shape), recorded_holdings(row));
    if (hlo != "{replicated}") {
      const NotationContext no_mesh{.shape = shape};
      EXPECT_EQ(holdings(read_layout(hlo_by_id, no_mesh), shape), recorded_holdings(row));
      EXPECT_EQ(write_layout(read_layout(hlo, no_mesh), Notation::kHlo), hlo);
    }

    EXPECT_EQ(write_layout(layout, Notation::kHlo, context), hlo);
    EXPECT_EQ(write_layout(layout, Notation::kHlo, by_device), hlo_by_id);
    EXPECT_EQ(write_layout(layout, Notation::kShardy, context),
              row["sdy_mesh"].get<std::string>() + '\n' + sharding);
    EXPECT_EQ(read_layout(write_layout(layout, Notation::kShardy, by_device), {.shape = shape}),
              layout);
    EXPECT_EQ(expect_round_trips(layout, shape).size(), layout.is_tensorflow_compatible() ? 8 : 7);
  }
}

TEST(NotationTest, ReadsAndWritesWhatPyTorchRecorded) {
  std::set<int> refused;
  for (const Json& row : rows_of("peers/torch_shards.jsonl", 300)) {
    SCOPED_TRACE(row["id"].dump());
    const NotationContext context = context_of(row);
    const std::string text = placements_text(row["placements"]);
    Layout layout;
    if (!error_of([&] { layout = read_layout(text, context); }).empty()) {
      EXPECT_TRUE(row["sharding"].is_null());
      refused.insert(row["id"].get<int>());
      continue;
    }
    EXPECT_EQ(holdings(layout, row["shape"]), recorded_holdings(row));
    EXPECT_EQ(write_layout(layout, Notation::kTorch, context), text);
    const std::set<Notation> taken = expect_round_trips(layout, row["shape"]);
    if (row["sharding"].is_null()) continue;
    EXPECT_EQ(layout, recorded_layout(row["sharding"], context));
    if (std::count(row["shape"].begin(), row["shape"].end(), 0) == 0) {
      EXPECT_EQ(taken.contains(Notation::kHlo), row["flat_split_agrees"].get<bool>());
    }
  }
  EXPECT_EQ(refused, (std::set{1, 37, 181, 182, 202, 255}));  // PyTorch has two meanings on these.
}

TEST(NotationTest, AStatedOrderSettlesWherePyTorchDisagreesWithItself) {
  const std::vector<Json> rows = rows_of("peers/torch_shards.jsonl", 300);
  const std::map<int, std::string> meant = {
      {1, "x=4,y=4:[y*x]"}, {181, "x=4,y=2:[y*x,_]"}, {182, "x=4,y=3,z=2:[z*y,_]"}};
  for (const auto& entry : meant) {
    NotationContext context = context_of(rows[entry.first]);
    const std::string text = placements_text(rows[entry.first]["placements"]);
    const Layout layout = Layout::parse(entry.second);
    EXPECT_REFUSED(read_layout(text, context), "state the order 'fully_shard'");
    EXPECT_REFUSED(to_torch(layout, context), "state the order 'fully_shard'");
    context.order = StridedOrder::kFullyShard;
    EXPECT_EQ(read_layout(text, context), layout);
    EXPECT_EQ(to_string(to_torch(layout, context)), text);
  }
}

TEST(NotationTest, WritesThePlacementsOfTheRecordedReshards) {
  for (const Json& row : rows_of("peers/reshard_costs.jsonl", 150)) {
    const NotationContext context = context_of(row);
    for (const char* end : {"src", "dst"}) {
      EXPECT_EQ(write_layout(recorded_layout(row[end], context), Notation::kTorch, context),
                placements_text(row["torch_placements"][end]));
    }
  }
}

TEST(NotationTest, TensorFlowsLayoutsAndMeshesRoundTripAndDraw) {
  for (const Json& row : rows_of("tf_dtensor/layouts.jsonl", 400)) {
    const std::string text = row["to_string"];
    // TensorFlow cannot read this text back either.
    if (row["is_single_device"] == true && row["rank"] != 0) {
      EXPECT_REFUSED(read_layout(text), "expected a layout");
      continue;
    }
    const Layout layout = Layout::parse(text);
    EXPECT_EQ(read_layout("Layout.from_string(" + text + ")\r\n"), layout);
    EXPECT_TRUE(to_svg(layout).ends_with("</svg>\n"));
    for (const Notation notation : kAll) {
      if (notation > Notation::kJson) break;
      EXPECT_EQ(read_layout(write_layout(layout, notation)), layout) << text;
    }
    const auto placed = [](const Split& s) { return s.wildcard == Wildcard::kNone; };
    if (layout.mesh().size() == 0 ||
        !std::all_of(layout.splits().begin(), layout.splits().end(), placed))
      continue;
    EXPECT_EQ(expect_round_trips(layout, Dims(layout.rank(), layout.mesh().size())).size(), 8);
  }
  for (const Json& row : rows_of("tf_dtensor/meshes.jsonl", 150)) {
    const Mesh mesh = Mesh::parse(row["to_string"].get<std::string>());
    EXPECT_FALSE(to_terminal(mesh, {}).empty());
    for (const Notation notation : kAll) {
      if (notation > Notation::kJson || (notation == Notation::kProto && mesh.is_empty())) continue;
      const std::string text = write_mesh(mesh, notation);
      EXPECT_TRUE(classify(text).is_mesh) << text;
      EXPECT_EQ(read_mesh(text), mesh) << text;
    }
  }
}

TEST(NotationTest, RandomLayoutsConvertExactlyOrAreRefused) {
  testing::Random random(7);
  std::map<Notation, int> taken;
  for (int i = 0; i < 1500; ++i) {
    Dims shape(random.between(0, 3));
    for (std::int64_t& size : shape) size = random.one_in(2) ? 24 : random.between(0, 20);
    const Layout layout =
        random.layout(Mesh::local(random.axes(24)), shape, {Reduction::kSum, Reduction::kProd});
    for (const Notation notation : expect_round_trips(layout, shape)) ++taken[notation];
  }
  for (const Notation notation : kAll) EXPECT_GT(taken[notation], 300) << name(notation);
}

TEST(NotationTest, DamagedTextIsReadOrRefusedWithAnOffsetInside) {
  const Layout layout = Layout::parse("x=2,y=2,z=2,w=2:[y*x,_]{sum:z}");
  std::vector<std::string> seeds = {
      "DTensor(local_tensor=tensor([1.]), device_mesh=DeviceMesh('cuda', [[0, 1], [2, 3]], "
      "mesh_dim_names=('a', 'b')), placements=(Shard(dim=0), Partial(sum)))",
      "DeviceMesh((a=2, b=2), 'cpu', stride=(1, 2)) S(0)R",
      "NamedSharding(mesh=Mesh('x': 2, axis_types=(Auto,)), spec=P('x',), memory_kind=device)",
      "{devices=[2,2]0,3,1,2 last_tile_dim_replicate}",
      "Layout.from_string(sharding_specs:x, mesh:|x=2|*CPU)"};
  for (const Notation notation : kAll) {
    if (notation != Notation::kTensorFlow) seeds.push_back(write_layout(layout, notation));
  }
  testing::Random random(11);
  const auto pick = [&](const auto& items) { return random.between(0, std::ssize(items) - 1); };
  int refused = 0;
  for (int i = 0; i < 20000; ++i) {
    std::string text = seeds[pick(seeds)];
    const std::string& donor = seeds[pick(seeds)];
    text.replace(pick(text), random.between(0, 4), donor.substr(pick(donor), random.between(0, 4)));
    if (random.one_in(8)) text.resize(pick(text));
    try {
      read_layout(text, {.mesh = random.one_in(2) ? std::optional(layout.mesh()) : std::nullopt});
    } catch (const ParseError& error) {
      EXPECT_LE(error.offset(), tidy(text).size()) << text;
      ++refused;
    } catch (const InvalidArgument&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 10000);
}

}  // namespace
}  // namespace shardmesh

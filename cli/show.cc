#include <algorithm>

#include "shardmesh/cli/command.h"
#include "shardmesh/cli/device_table.h"
#include "shardmesh/cli/input.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/notation/json.h"
#include "shardmesh/picture/census.h"

namespace shardmesh::cli {
namespace {

std::string describe_mesh(const Mesh& mesh) {
  const std::string type = mesh.device_type().empty() ? "" : mesh.device_type() + ' ';
  std::string out = count_of(mesh.num_positions(), type + "device");
  if (!mesh.name().empty()) out += ", named " + quote(mesh.name());
  if (mesh.num_local_devices() < mesh.size()) {
    out += fmt::format(", {} in this process", mesh.num_local_devices());
  }
  return out;
}

/// "[(0:4, 8:10), 0:3]"
std::string describe_ranges(const ShardRanges& ranges) {
  constexpr std::size_t kMostRanges = 8;
  std::vector<std::string> dims;
  for (const std::vector<Range>& dim : ranges) {
    std::string text = dim.empty() ? "none" : "";
    for (std::size_t i = 0; i < std::min(dim.size(), kMostRanges); ++i) {
      text += fmt::format("{}{}:{}", i > 0 ? ", " : "", dim[i].start, dim[i].stop);
    }
    if (dim.size() > kMostRanges) text += ", ...";
    dims.push_back(dim.size() > 1 ? '(' + text + ')' : text);
  }
  return fmt::format("[{}]", fmt::join(dims, ", "));
}

JsonText::Members device_json(const Mesh& mesh, const Dims& numbers, std::int64_t position) {
  const std::string_view name = mesh.device_at(position);
  return {{"device", numbers[position]},
          {"position", position},
          {"location", mesh.axes().empty() ? Dims{} : mesh.device_location(position)},
          {"name", name.empty() ? JsonText() : name}};
}

void show_mesh(const Mesh& mesh, const Arguments& arguments, const Console& console) {
  const Dims numbers = device_numbers(mesh);
  if (arguments.has("--json")) {
    std::vector<JsonText> devices;
    for (std::int64_t p = 0; p < mesh.num_positions(); ++p) {
      devices.push_back(JsonText::object(device_json(mesh, numbers, p)));
    }
    return Console::print_json({{"mesh", to_json(mesh)}, {"devices", devices}});
  }
  console.print_facts({{"mesh", mesh.summary() + ": " + describe_mesh(mesh)}});
  Console::print('\n' + to_terminal(mesh, console.style()));
  print_device_table(console, {"device", "location", "name"}, mesh.num_positions(),
                     arguments.has("--all"), [&](std::int64_t p) -> Row {
                       return {std::to_string(numbers[p]), describe_location(mesh, p),
                               mesh.device_at(p).empty() ? "-" : std::string(mesh.device_at(p))};
                     });
}

/// A layout, and what the options say about the tensor.
class LayoutReport {
 public:
  LayoutReport(Layout layout, std::optional<Dims> shape, const Arguments& arguments)
      : layout_(std::move(layout)),
        numbers_(device_numbers(layout_.mesh())),
        dtype_(read_dtype(arguments.get("--dtype", "float32"))),
        has_shape_(shape),
        shape_(std::move(shape).value_or(Dims{})),
        has_index_(arguments.has("--index")) {
    for (const MeshAxis& axis : replicating_axes(layout_)) {
      replicas_ *= axis.size;
      if (axis.size > 1) replica_axes_.push_back(axis.name);
    }
    if (!has_shape_) return;
    check_shape("show", shape_, dtype_);
    census_ = take_census(layout_, shape_);
    if (!has_index_) return;
    index_ = shape_argument(arguments, "--index");
    holders_ = find_element(layout_, shape_, index_);
  }

  void print_json() const {
    JsonText::Members out = {{"short", layout_.to_short_string()},
                             {"layout", to_json(layout_)},
                             {"replicas", replicas_}};
    std::vector<JsonText> devices;
    for (std::int64_t p = 0; p < mesh().num_positions(); ++p) {
      JsonText::Members device = device_json(mesh(), numbers_, p);
      if (has_shape_) {
        const Dims local = layout_.shard_shape(shape_, p);
        device.insert(device.end(), {{"ranges", layout_.shard_ranges(shape_, p)},
                                     {"shape", local},
                                     {"bytes", num_elements(local) * size_of(dtype_)}});
      }
      devices.push_back(JsonText::object(device));
    }
    if (has_shape_) {
      out.insert(out.end(), {{"shape", shape_},
                             {"dtype", name(dtype_)},
                             {"bytes", num_elements(shape_) * size_of(dtype_)},
                             {"imbalance", census_.imbalance},
                             {"empty_shards", census_.empty_shards}});
    }
    if (has_index_) out.insert(out.end(), {{"index", index_}, {"holders", holders_json()}});
    out.emplace_back("devices", devices);
    Console::print_json(out);
  }

  void print(const Console& console, bool all) const {
    console.print_facts(facts());
    if (has_index_) {
      return print_device_table(console, {"device", "location", "local index"},
                                std::ssize(holders_), all, [&](std::int64_t i) -> Row {
                                  const std::int64_t p = holders_[i].position;
                                  return {std::to_string(numbers_[p]), describe_location(mesh(), p),
                                          to_string(holders_[i].local_index)};
                                });
    }
    const std::optional<Dims> shape = has_shape_ ? std::optional(shape_) : std::nullopt;
    Console::print('\n' + to_terminal(layout_, shape, console.style()));
    if (!has_shape_) return Console::print("--shape adds each device's ranges and bytes\n");
    print_device_table(console, {"device", "location", "ranges", "shape", "bytes"},
                       mesh().num_positions(), all, [&](std::int64_t p) -> Row {
                         const Dims local = layout_.shard_shape(shape_, p);
                         return {std::to_string(numbers_[p]), describe_location(mesh(), p),
                                 describe_ranges(layout_.shard_ranges(shape_, p)), to_string(local),
                                 bytes(num_elements(local))};
                       });
  }

 private:
  const Mesh& mesh() const { return layout_.mesh(); }
  std::string bytes(std::int64_t elements) const {
    return format_bytes(elements * size_of(dtype_));
  }

  JsonText holders_json() const {
    std::vector<JsonText> holders;
    for (const Holding& holding : holders_) {
      JsonText::Members holder = device_json(mesh(), numbers_, holding.position);
      holder.emplace_back("local_index", holding.local_index);
      holders.push_back(JsonText::object(holder));
    }
    return holders;
  }

  std::string describe_shards() const {
    if (census_.smallest == census_.largest) return bytes(census_.largest) + " each";
    const std::string ratio =
        census_.imbalance < 1.01 ? "within 1% of" : fmt::format("{:.3g}x", census_.imbalance);
    std::string out = fmt::format("{} to {}; the largest is {} the mean", bytes(census_.smallest),
                                  bytes(census_.largest), ratio);
    if (census_.empty_shards == 0) return out;
    const Dims empty = empty_devices(layout_, shape_);
    return fmt::format("{}; {} empty ({})", out, empty.size(), list_numbers(empty, 24));
  }

  std::vector<Row> facts() const {
    std::vector<Row> rows = {{"layout", layout_.summary()}, {"mesh", describe_mesh(mesh())}};
    if (has_shape_) {
      rows.push_back({"tensor", fmt::format("{} {}, {}", name(dtype_), to_string(shape_),
                                            bytes(num_elements(shape_)))});
      rows.push_back({"shards", describe_shards()});
    }
    rows.push_back({"replicas", replicas_ == 1 ? "1"
                                               : fmt::format("{}, over {}", replicas_,
                                                             fmt::join(replica_axes_, ", "))});
    if (const Partial& partial = layout_.partial(); !partial.axes.empty()) {
      rows.push_back({"pending", fmt::format("{} over {}", name(partial.reduction),
                                             fmt::join(partial.axes, ", "))});
    }
    if (has_index_) {
      rows.push_back({"element", fmt::format("{} is on {}", to_string(index_),
                                             count_of(std::ssize(holders_), "device"))});
    }
    return rows;
  }

  Layout layout_;
  Dims numbers_;
  DType dtype_;
  bool has_shape_;
  Dims shape_;
  bool has_index_;
  Dims index_;
  std::int64_t replicas_ = 1;
  std::vector<std::string> replica_axes_;
  Census census_;
  std::vector<Holding> holders_;
};

ExitCode run_show(const Arguments& arguments, const Console& console) {
  const NotationContext given = context_argument(arguments, console);
  const TidyText text = text_argument(arguments, "LAYOUT");
  const NotationContext context = text.complete(given);
  if (arguments.has("--index") && !context.shape) throw UsageError("--index needs --shape");
  const std::string svg = arguments.get("--svg", "");
  if (text.kind().is_mesh && !context.shape) {
    const Mesh mesh = mesh_from("mesh", text);
    if (arguments.has("--svg")) write_file(svg, to_svg(mesh));
    if (svg != "-") show_mesh(mesh, arguments, console);
    return kSuccess;
  }
  const Layout layout = sole_layout(text, context);
  const LayoutReport report(layout, context.shape, arguments);
  if (arguments.has("--svg")) write_file(svg, to_svg(layout, context.shape));
  if (svg == "-") return kSuccess;
  if (arguments.has("--json")) {
    report.print_json();
  } else {
    report.print(console, arguments.has("--all"));
  }
  return kSuccess;
}

}  // namespace

Command show_command() {
  return {.name = "show",
          .summary = "Draw a layout or a mesh, and list what each device holds",
          .parameters = with_context_parameters(
              {{"LAYOUT", "", "A layout or a mesh, in any notation"},
               {"--shape", "SHAPE", "The tensor's shape, as in 1024,768"},
               {"--dtype", "DTYPE", "The tensor's dtype (default: float32)"},
               {"--index", "INDEX", "Say who holds this element, as in 5,7"},
               {"--svg", "FILE", "Also write the picture to a file; - prints only that"},
               {"--all", "", "List every device, however many"}}),
          .examples = {"'x=2,y=4:[x,y]' --shape 1024,768 --dtype bf16",
                       "'tp=2:[tp(segments=4+2+2),_]' --shape 8,16 --svg qkv.svg",
                       "'[Shard(0), Shard(1)]' --mesh dp=2,tp=4 --shape 8,8 --index 5,7"},
          .run = run_show};
}

}  // namespace shardmesh::cli

#include "shardmesh/cli/input.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/notation/torch.h"

namespace shardmesh::cli {
namespace {

template <class Read>
auto located(const std::string& subject, const TidyText& text, Read read) {
  try {
    return read();
  } catch (const ParseError& error) {
    if (text.is_bytes()) throw;
    throw TextError(subject, text.text(), error);
  }
}

}  // namespace

TidyText text_argument(const Arguments& arguments, const std::string& name) {
  return TidyText(load(arguments[name]));
}

Mesh mesh_argument(const Arguments& arguments, const std::string& name) {
  return mesh_from(name, text_argument(arguments, name));
}

Dims shape_argument(const Arguments& arguments, const std::string& name) {
  return read_value(name, load(arguments[name]), read_shape);
}

std::int64_t bytes_argument(const Arguments& arguments, const std::string& name) {
  return read_value(name, arguments[name], read_bytes);
}

std::vector<Parameter> with_context_parameters(std::vector<Parameter> own) {
  own.insert(own.end(),
             {{"--mesh", "MESH", "The mesh, for text that names none"},
              {"--rank", "N", "The tensor's rank, for text that leaves it open"},
              {.name = "--order",
               .value = "ORDER",
               .help = "What _StridedShard means where PyTorch has two meanings",
               .choices = {"fully_shard", "distribute_tensor"}},
              {"--device-ids", "", "HLO and Shardy text numbers devices, not mesh positions"}});
  return own;
}

NotationContext context_argument(const Arguments& arguments, const Console& console) {
  NotationContext context;
  if (arguments.has("--mesh")) context.mesh = mesh_argument(arguments, "--mesh");
  if (arguments.has("--shape")) context.shape = shape_argument(arguments, "--shape");
  if (arguments.has("--rank")) {
    context.rank = parse_integer(arguments["--rank"]);
    if (!context.rank) fail("--rank: {} is not a whole number", quote(arguments["--rank"]));
    if (context.shape && std::ssize(*context.shape) != context.rank) {
      throw UsageError("--rank differs from that of --shape; give only the shape");
    }
  }
  if (arguments.has("--order")) context.order = parse_strided_order(arguments["--order"]);
  if (arguments.has("--device-ids")) context.numbering = Numbering::kDevices;
  context.on_note = [&console](const std::string& text) { console.note(text); };
  return context;
}

Mesh mesh_from(const std::string& subject, const TidyText& text) {
  return located(subject, text, [&] { return read_mesh(text); });
}

Layout layout_from(const std::string& subject, const TidyText& text,
                   const NotationContext& context) {
  return located(subject, text, [&] { return read_layout(text, context); });
}

Layout sole_layout(const TidyText& text, const NotationContext& context) {
  Layout layout = layout_from("layout", text, context);
  if (context.shape) layout.check_shape("--shape", *context.shape);
  if (context.mesh && !layout.is_single_device() && *context.mesh != layout.mesh()) {
    check_stated_mesh(layout, *context.mesh);
    context.note("the text names its own mesh, so --mesh is not used");
  }
  return layout;
}

}  // namespace shardmesh::cli

#include "shardmesh/proto/convert.h"
#include "shardmesh/cli/command.h"
#include "shardmesh/cli/input.h"

namespace shardmesh::cli {
namespace {

ExitCode run_convert(const Arguments& arguments, const Console& console) {
  const Notation target = parse_notation(arguments["--to"]);
  const bool binary = arguments.has("--binary");
  if (binary && (target != Notation::kProto || arguments.has("--json"))) {
    throw UsageError("--binary goes only with --to proto, and not with --json");
  }
  const NotationContext given = context_argument(arguments, console);
  const TidyText text = text_argument(arguments, "TEXT");
  const NotationContext context = text.complete(given);
  const TextKind kind = text.kind();

  Mesh mesh;
  std::string result;
  if (kind.is_mesh) {
    mesh = mesh_from("mesh", text);
    result = binary ? to_proto(mesh) : write_mesh(mesh, target);
  } else {
    const Layout layout = sole_layout(text, context);
    mesh = layout.mesh();
    result = binary ? to_proto(layout) : write_layout(layout, target, context);
  }
  if (arguments.has("--json")) {
    Console::print_json({{"from", name(kind.notation)},
                         {"to", name(target)},
                         {"text", result},
                         {"mesh", mesh.to_short_string()}});
  } else {
    Console::print(binary ? result : result + '\n');
  }
  return kSuccess;
}

}  // namespace

Command convert_command() {
  return {.name = "convert",
          .summary = "Write a layout in another notation",
          .parameters = with_context_parameters(
              {{"TEXT", "", "A layout or a mesh, in any notation"},
               {.name = "--to",
                .value = "NOTATION",
                .help = "The notation to write",
                .required = true,
                .choices = {"tf", "short", "proto", "json", "torch", "jax", "hlo", "shardy"}},
               {"--shape", "SHAPE", "The tensor's shape; without it, sizes are taken to divide"},
               {"--binary", "", "Write a proto's bytes, not their hex"}}),
          .examples = {"'x=2,y=4:[x*y,_]' --to torch",
                       "'[Shard(0), Replicate()]' --mesh dp=2,tp=4 --shape 8,4 --to jax",
                       "'{devices=[4,2]<=[2,4]T(1,0)}' --mesh x=2,y=4 --to short"},
          .run = run_convert};
}

}  // namespace shardmesh::cli

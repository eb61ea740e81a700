#include "shardmesh/cli/command.h"
#include "shardmesh/cli/input.h"
#include "shardmesh/core/fail.h"

namespace shardmesh::cli {
namespace {

void check(const Arguments& arguments, const Console& console) {
  const NotationContext given = context_argument(arguments, console);
  const TidyText text = text_argument(arguments, "TEXT");
  const NotationContext context = text.complete(given);
  const TextKind kind = text.kind();
  std::string short_form;
  std::string summary;
  if (kind.is_mesh && !context.shape) {
    const Mesh mesh = mesh_from("mesh", text);
    short_form = mesh.to_short_string();
    summary = mesh.summary();
  } else {
    const Layout layout = sole_layout(text, context);
    short_form = layout.to_short_string();
    summary = layout.summary();
  }
  const std::string_view noun = kind.is_mesh ? "mesh" : "layout";
  if (arguments.has("--json")) {
    Console::print_json({{"valid", true},
                         {"kind", noun},
                         {"notation", name(kind.notation)},
                         {"short", short_form}});
  } else {
    Console::print(fmt::format("valid {} ({}): {}\n", noun, name(kind.notation), summary));
  }
}

ExitCode run_check(const Arguments& arguments, const Console& console) {
  try {
    check(arguments, console);
    return kSuccess;
  } catch (const InvalidArgument& error) {
    if (!arguments.has("--json")) throw;
    JsonText::Members verdict = {{"valid", false}, {"error", error.what()}};
    if (const auto* fault = dynamic_cast<const TextError*>(&error)) {
      verdict.insert(verdict.end(), {{"text", fault->text()}, {"offset", fault->offset()}});
    }
    Console::print_json(verdict);
    throw;
  }
}

}  // namespace

Command check_command() {
  return {.name = "check",
          .summary = "Say whether a layout or mesh is valid, and where its fault is",
          .parameters = with_context_parameters(
              {{"TEXT", "", "A layout or a mesh, in any notation"},
               {"--shape", "SHAPE", "Also check that a tensor of this shape can have the layout"}}),
          .examples = {"'data=2,model=4:[data,modle]'", "'x=2:[x(segments=4+2+2),_]' --shape 8,16",
                       "@layout.txt --json"},
          .run = run_check};
}

}  // namespace shardmesh::cli

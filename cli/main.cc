#include <CLI/CLI.hpp>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "shardmesh/cli/command.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/core/version.h"

namespace shardmesh::cli {
namespace {

constexpr const char* kFooter =
    R"(A layout is written like 'x=2,y=4:[x,_]', or in TensorFlow's, PyTorch's, JAX's, XLA's or
Shardy's notation. Give - to read it from standard input, or @FILE from a file.

Examples:
  shardmesh show 'x=2,y=4:[x,y]' --shape 1024,768 --dtype bf16
  shardmesh convert 'x=2,y=4:[x*y,_]' --to torch
  shardmesh plan 'x=8:[x,_]' '[_,x]' --shape 8192,8192 --hosts 2
  shardmesh inspect model.safetensors

Exit status: 0 for success, 1 for invalid input, 2 for wrong usage.)";

std::vector<Command> all_commands() {
  std::vector<Command> commands = {show_command(),  check_command(),   convert_command(),
                                   plan_command(),  inspect_command(), reshard_command(),
                                   doctor_command()};
  for (Command& command : commands) {
    command.parameters.push_back({"--json", "", "Print the result as JSON"});
  }
  return commands;
}

void declare(CLI::App& app, const Command& command) {
  CLI::App& sub = *app.add_subcommand(command.name, command.summary);
  for (const Parameter& parameter : command.parameters) {
    const bool is_option = parameter.name.starts_with('-');
    if (is_option && parameter.value.empty()) {
      sub.add_flag(parameter.name, parameter.help)->disable_flag_override();
      continue;
    }
    CLI::Option& option = *sub.add_option(parameter.name, parameter.help);
    option.type_name(parameter.value)->required(parameter.required || !is_option);
    if (!parameter.choices.empty()) option.check(CLI::IsMember(parameter.choices));
  }
  std::string footer = "Examples:";
  for (const std::string& example : command.examples) {
    footer += fmt::format("\n  shardmesh {} {}", command.name, example);
  }
  sub.footer(footer);
}

Arguments collect(const CLI::App& sub, const Command& command) {
  std::map<std::string, std::string> given;
  for (const Parameter& parameter : command.parameters) {
    const CLI::results_t& results = sub.get_option(parameter.name)->results();
    if (!results.empty()) given[parameter.name] = results.back();
  }
  return Arguments(std::move(given));
}

/// Throws UsageError for a first word that names no command.
void check_command_name(const std::vector<Command>& commands, const std::string& word) {
  std::vector<std::string> names;
  for (const Command& command : commands) {
    if (command.name == word) return;
    names.push_back(command.name);
  }
  const std::optional<std::string> meant = closest(word, names);
  fail<UsageError>("there is no command {}; {}", quote(word),
                   meant ? fmt::format("did you mean '{}'?", *meant)
                         : fmt::format("use one of {}", fmt::join(names, ", ")));
}

ExitCode run(int argc, char** argv, const Console& console) {
  const std::vector<Command> commands = all_commands();
  if (argc > 1 && argv[1][0] != '-') check_command_name(commands, argv[1]);

  CLI::App app(
      "See, check, convert and plan the layouts of sharded tensors, and their checkpoints.",
      "shardmesh");
  app.set_version_flag("--version", "shardmesh " + std::string(version()))
      ->description("Print the version");
  app.require_subcommand(1);
  for (const Command& command : commands) declare(app, command);
  app.footer(kFooter);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return kSuccess;
  } catch (const CLI::ParseError& error) {
    const std::vector<CLI::App*> chosen = app.get_subcommands();
    fail<UsageError>("{}; see 'shardmesh {}--help'", error.what(),
                     chosen.empty() ? "" : chosen[0]->get_name() + ' ');
  }
  const CLI::App& sub = *app.get_subcommands().at(0);
  const Command& command = *std::find_if(
      commands.begin(), commands.end(), [&](const Command& c) { return c.name == sub.get_name(); });
  return command.run(collect(sub, command), console);
}

}  // namespace
}  // namespace shardmesh::cli

int main(int argc, char** argv) {
  using namespace shardmesh::cli;
  // A write past the process's limit on file sizes then fails, and does not end the process.
  static_cast<void>(std::signal(SIGXFSZ, SIG_IGN));
  const Console console;
  try {
    const ExitCode code = run(argc, argv, console);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
      shardmesh::fail("cannot write the output: {}", std::strerror(errno));
    }
    return code;
  } catch (const UsageError& error) {
    console.report(error);
    return kWrongUsage;
  } catch (const std::exception& error) {
    console.report(error);
    return kInvalidInput;
  }
}

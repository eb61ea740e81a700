#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "shardmesh/cli/console.h"

/// To add a subcommand, define its Command in a file of its own, declare it at the end of this
/// file, and list it in main.cc. Only main.cc sees the argument parser, which is slow to compile.
namespace shardmesh::cli {

enum ExitCode : std::uint8_t { kSuccess = 0, kInvalidInput = 1, kWrongUsage = 2 };

/// Options that make no sense together.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Parameter {
  std::string name;   ///< "--shape" for an option; "LAYOUT" for an argument, which is required.
  std::string value;  ///< What an option takes, as in "SHAPE"; empty for a flag.
  std::string help;
  bool required = false;
  std::vector<std::string> choices;  ///< If any, the only values allowed.
};

/// The parameters that were given, by name. Every command also has "--json".
class Arguments {
 public:
  explicit Arguments(std::map<std::string, std::string> given) : given_(std::move(given)) {}

  bool has(const std::string& name) const { return given_.contains(name); }
  /// For a required parameter, or after `has`.
  const std::string& operator[](const std::string& name) const { return given_.at(name); }
  std::string get(const std::string& name, const std::string& fallback) const {
    return has(name) ? given_.at(name) : fallback;
  }

 private:
  std::map<std::string, std::string> given_;
};

struct Command {
  std::string name;
  std::string summary;
  std::vector<Parameter> parameters;
  std::vector<std::string> examples;  ///< Each follows "shardmesh NAME ".
  /// An exception is reported on standard error, and exits with kInvalidInput or kWrongUsage.
  std::function<ExitCode(const Arguments&, const Console&)> run;
};

Command show_command();
Command check_command();
Command convert_command();
Command plan_command();
Command inspect_command();
Command reshard_command();
Command doctor_command();

}  // namespace shardmesh::cli

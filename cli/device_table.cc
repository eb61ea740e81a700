#include "shardmesh/cli/device_table.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/core/scanner.h"

namespace shardmesh::cli {

void print_device_table(const Console& console, const Row& heading, std::int64_t count, bool all,
                        const std::function<Row(std::int64_t)>& row) {
  constexpr std::int64_t kLongest = 16;
  constexpr std::int64_t kAtEachEnd = 4;
  const bool cut = !all && count > kLongest;
  std::vector<Row> rows = {heading};
  for (std::int64_t i = 0; i < count; ++i) {
    if (cut && i == kAtEachEnd) {
      rows.push_back({"..."});
      i = count - kAtEachEnd;
    }
    rows.push_back(row(i));
  }
  Console::print("\n");
  console.print_table(rows);
  if (cut) Console::print(fmt::format("--all lists all {} devices\n", count));
}

std::string describe_location(const Mesh& mesh, std::int64_t position) {
  if (mesh.axes().empty()) return "-";
  const Dims location = mesh.device_location(position);
  std::string out;
  for (std::size_t a = 0; a < location.size(); ++a) {
    out += fmt::format("{}{}={}", a > 0 ? "," : "", spell_name(mesh.axes()[a].name), location[a]);
  }
  return out;
}

}  // namespace shardmesh::cli

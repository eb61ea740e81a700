// Runs a fuzz target on each file of a folder, without libFuzzer.

#include <filesystem>
#include <fstream>
#include <vector>

#include "shardmesh/tests/fuzz/fuzz.h"

int main(int argc, char** argv) {
  shardmesh::fuzz::require(argc == 2, "the only argument is a folder");
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator(argv[1])) {
    std::ifstream file(entry.path(), std::ios::binary);
    const std::vector<std::uint8_t> bytes(std::istreambuf_iterator<char>(file), {});
    static_cast<void>(std::fprintf(stderr, "%s\n", entry.path().c_str()));
    LLVMFuzzerTestOneInput(bytes.data(), bytes.size());
    ++count;
  }
  shardmesh::fuzz::require(count > 0, "the folder has inputs");
}

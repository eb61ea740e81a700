#pragma once

#include <string>

#pragma GCC visibility push(default)
namespace shardmesh {

/// What was found of a library that is loaded on first use.
struct LibraryInfo {
  std::string version;
  std::string path;
  std::string problem;  ///< If it cannot be used: why, and what to do about it.

  bool usable() const { return problem.empty(); }
};

/// These load the library, start nothing, and never throw.
LibraryInfo nccl_info();
LibraryInfo mpi_info();

/// These try what direct links need of this machine, and say what fails; empty if nothing does.
std::string shared_memory_problem();
/// It forks a child, which tries to read this process's memory.
std::string in_place_problem();

}  // namespace shardmesh
#pragma GCC visibility pop

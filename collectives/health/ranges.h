#pragma once

#include <cstdint>

/// Sets of processes as a status holds them: the start and the stop of each run.
namespace shardmesh {

template <class Ascending, class Field>
void write_ranges(const Ascending& processes, Field& out) {
  for (const std::int32_t process : processes) {
    if (out.empty() || out[out.size() - 1] != process) {
      out.Add(process);
      out.Add(process);
    }
    ++out[out.size() - 1];
  }
}

template <class Field, class Visit>
void for_each_in_ranges(const Field& ranges, Visit visit) {
  for (int i = 0; i + 1 < ranges.size(); i += 2) {
    for (std::int32_t process = ranges[i]; process < ranges[i + 1]; ++process) visit(process);
  }
}

template <class Field>
bool ranges_contain(const Field& ranges, std::int32_t process) {
  for (int i = 0; i + 1 < ranges.size(); i += 2) {
    if (ranges[i] <= process && process < ranges[i + 1]) return true;
  }
  return false;
}

}  // namespace shardmesh

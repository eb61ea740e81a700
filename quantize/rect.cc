#include "shardmesh/quantize/rect.h"

#include <algorithm>
#include <map>

namespace shardmesh::quantize {
namespace {

/// How many more rectangles of each list cover the columns from here on.
struct Cover {
  std::int64_t kept = 0;
  std::int64_t taken = 0;
};

std::vector<Range> left_over(const std::map<std::int64_t, Cover>& changes) {
  std::vector<Range> runs;
  Cover cover;
  bool inside = false;
  for (const auto& [column, change] : changes) {
    cover = {cover.kept + change.kept, cover.taken + change.taken};
    if (inside) runs.back().stop = column;
    const bool now = cover.kept > 0 && cover.taken == 0;
    if (now && !inside) runs.push_back({column, column});
    inside = now;
  }
  return runs;
}

}  // namespace

std::int64_t area_of(const Rects& rects) {
  std::int64_t area = 0;
  for (const Rect& rect : rects) area += rect.area();
  return area;
}

// Sweeps down the rows. A rectangle of the result stays open while its columns do not change.
Rects subtract(const Rects& kept, const Rects& taken) {
  std::map<std::int64_t, std::vector<std::pair<Range, Cover>>> edges;
  const auto add_edges = [&](const Rects& rects, Cover one) {
    for (const Rect& rect : rects) {
      if (rect.empty()) continue;
      edges[rect.rows.start].emplace_back(rect.columns, one);
      edges[rect.rows.stop].emplace_back(rect.columns, Cover{-one.kept, -one.taken});
    }
  };
  add_edges(kept, {.kept = 1});
  add_edges(taken, {.taken = 1});

  Rects result;
  std::map<std::int64_t, Cover> changes;
  const auto change_at = [&](std::int64_t column, Cover by, int sign) {
    Cover& change = changes[column];
    change = {change.kept + sign * by.kept, change.taken + sign * by.taken};
    if (change.kept == 0 && change.taken == 0) changes.erase(column);
  };
  std::map<std::pair<std::int64_t, std::int64_t>, std::size_t> open;
  for (const auto& [row, here] : edges) {
    for (const auto& [columns, by] : here) {
      change_at(columns.start, by, 1);
      change_at(columns.stop, by, -1);
    }
    for (const auto& [columns, index] : open) result[index].rows.stop = row;
    decltype(open) next;
    for (const Range run : left_over(changes)) {
      const auto found = open.find({run.start, run.stop});
      next[{run.start, run.stop}] = found != open.end() ? found->second : result.size();
      if (found == open.end()) result.push_back({{row, row}, run});
    }
    open = std::move(next);
  }
  return result;
}

}  // namespace shardmesh::quantize

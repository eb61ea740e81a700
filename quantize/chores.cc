#include "shardmesh/quantize/chores.h"

#include <algorithm>

#include "shardmesh/layout/axis_roles.h"
#include "shardmesh/plan/plan.h"
#include "shardmesh/quantize/rule.h"

namespace shardmesh::quantize {
namespace {

/// A round is filled from slices of at most this share of its staging memory.
constexpr std::int64_t kSlicesPerRound = 4;

/// The dtype in which a job's values travel wide.
DType wide_dtype(const Ledger& ledger, const Job& job) {
  // A batch may fill one tensor from, or read one into, tensors of several dtypes.
  DType dtype = ledger.operand(job.shares[0].tensor).dtype;
  for (const Share& share : job.shares) {
    if (ledger.operand(share.tensor).dtype != dtype) dtype = DType::kFloat32;
  }
  if (job.quantizes && job.coded.format.precision == DType::kBFloat16) return DType::kBFloat16;
  return dtype == DType::kFloat64 ? DType::kFloat32 : dtype;
}

/// The staging memory in which a rank can do the smallest slice of a chore.
std::int64_t least_staging(const Ledger& ledger, const Chore& chore) {
  constexpr std::int64_t kWorthARound = 256;
  const std::int64_t unit = chore.work == Work::kEncode ? chore.route.blocks.largest() : 0;
  const std::int64_t bytes = 1 + (chore.wide ? size_of(wide_dtype(ledger, chore.route.job)) : 0);
  return (unit * bytes + kWorthARound) *
         ledger.operand(chore.host).placement.most_positions_per_rank();
}

enum class Role : std::uint8_t { kValues, kCodes, kScales, kGlobalScale };

/// What one slice of a chore does, on each of its workers.
class Slice {
 public:
  Slice(const ConversionInputs& inputs, Ledger& ledger, const Chore& chore, const Rect& rect)
      : inputs_(inputs),
        ledger_(ledger),
        chore_(chore),
        route_(chore.route),
        rect_(rect),
        blocks_(chore.work == Work::kMeasure ? *route_.gauge : route_.blocks),
        host_(ledger.operand(chore.host)),
        replicas_(replica_axes(host_.layout).size()),
        tasks_(chore.plot.sites.size()) {
    const Coded& coded = route_.job.coded;
    const std::int64_t matrix = rect.rows.start / blocks_.rows.size();
    const Plane codes{Role::kCodes,
                      coded.codes,
                      route_.codes,
                      route_.bytes_of(rect),
                      {blocks_.matrices, blocks_.rows.size(),
                       route_.bytes_of(blocks_.values().all()).columns.size()}};
    const Plane scales{Role::kScales, coded.scales, route_.scales, blocks_.over(rect),
                       blocks_.scales()};
    if (chore.work == Work::kDecode) {
      // Every holder of plain values must write them, but one piece is enough to fill a staging.
      const std::size_t workers = chore.wide ? replicas_ : tasks_.size();
      for (std::size_t first = 0; first < workers; first += replicas_) {
        add_inlet(codes, first);
        add_inlet(scales, first);
        if (!route_.global_scales) continue;
        add_inlet({Role::kGlobalScale,
                   coded.global_scale,
                   *route_.global_scales,
                   {{matrix, matrix + 1}, {0, 1}},
                   {blocks_.matrices, 1, 1}},
                  first);
      }
    } else if (chore.work == Work::kMeasure) {
      tasks_[0].emplace();
    } else {
      add_outlets(codes);
      if (chore.work == Work::kEncode) add_outlets(scales);
    }
    if (!chore.wide) return;
    for (std::size_t first = 0; first < tasks_.size(); first += replicas_) {
      if (std::ranges::none_of(std::span(tasks_).subspan(first, replicas_), &Entry::has_value))
        continue;
      stops_.push_back({Role::kValues, 0, wide_dtype(ledger, route_.job),
                        chore.work == Work::kDecode, first, rect, rect, blocks_.values()});
    }
  }

  /// The staging memory that it takes from each rank.
  std::map<Rank, std::int64_t> bytes() const {
    std::map<Rank, std::int64_t> bytes;
    for (const Stop& stop : stops_) {
      for (std::size_t w = stop.first_worker; w < stop.first_worker + replicas_; ++w)
        bytes[rank_of(w)] += round_up(stop.rect.area() * size_of(stop.dtype), Ledger::kAlignment);
    }
    return bytes;
  }

  void add_to(std::size_t round) {
    for (const Stop& stop : stops_) stage(round, stop);
    for (std::size_t w = 0; w < tasks_.size(); ++w) {
      if (tasks_[w] && rank_of(w).process == inputs_.process)
        ledger_.round(round).tasks.push_back(finish(w));
    }
  }

 private:
  using Entry = std::optional<PlannedTask>;

  /// The slice's part of one plane.
  struct Plane {
    Role role;
    std::size_t tensor;
    const Plots& plots;
    Rect rect;
    Stack stack;
  };

  /// A rectangle that stops in the staging memory of one piece's replicas.
  struct Stop {
    Role role;
    std::size_t tensor;
    DType dtype;
    bool outbound;
    std::size_t first_worker;
    Rect rect;
    Rect whole;  ///< The slice's part of the plane.
    Stack stack;
  };

  const Rank& rank_of(std::size_t worker) const {
    return host_.placement[chore_.plot.sites[worker].position].rank;
  }

  static Rect relative(const Rect& part, const Rect& whole) {
    return {{part.rows.start - whole.rows.start, part.rows.stop - whole.rows.start},
            {part.columns.start - whole.columns.start, part.columns.stop - whole.columns.start}};
  }

  void add_port(std::size_t worker, Role role, const PlannedPort& port) {
    PlannedTask& task = tasks_[worker] ? *tasks_[worker] : tasks_[worker].emplace();
    if (role == Role::kValues) task.values = port;
    if (role == Role::kCodes) task.codes.push_back(port);
    if (role == Role::kScales) task.scales.push_back(port);
    if (role == Role::kGlobalScale) task.table = port;
  }

  void add_stop(const Plane& plane, bool outbound, std::size_t first_worker, const Rect& rect) {
    stops_.push_back({plane.role, plane.tensor, ledger_.operand(plane.tensor).dtype, outbound,
                      first_worker, rect, plane.rect, plane.stack});
    for (std::size_t w = first_worker; w < first_worker + replicas_; ++w) {
      if (!tasks_[w]) tasks_[w].emplace();
    }
  }

  void add_outlets(const Plane& plane) {
    std::map<Rank, std::size_t> workers;
    for (std::size_t w = 0; w < tasks_.size(); ++w) workers.try_emplace(rank_of(w), w);
    const Placement& holders = ledger_.operand(plane.tensor).placement;
    for (const Plot* plot : plane.plots.meeting(plane.rect)) {
      const Rect part = plot->rect & plane.rect;
      const auto is_near = [&](const Site& site) {
        return workers.contains(holders[site.position].rank);
      };
      if (!std::ranges::all_of(plot->sites, is_near)) {
        add_stop(plane, /*outbound=*/true, 0, part);
        continue;
      }
      for (const Site& site : plot->sites) {
        add_port(workers[holders[site.position].rank], plane.role,
                 {plane.tensor, site.of(part, plot->rect), relative(part, plane.rect)});
      }
    }
  }

  void add_inlet(const Plane& plane, std::size_t first_worker) {
    const std::vector<const Plot*> plots = plane.plots.meeting(plane.rect);
    const Placement& holders = ledger_.operand(plane.tensor).placement;
    std::map<Rank, Site> sites;
    for (const Plot* plot : plots) {
      if ((plot->rect & plane.rect) != plane.rect) continue;
      for (const Site& site : plot->sites)
        sites.try_emplace(holders[site.position].rank, site.of(plane.rect, plot->rect));
    }
    const std::size_t stop = first_worker + replicas_;
    for (std::size_t w = first_worker; w < stop; ++w) {
      if (!sites.contains(rank_of(w))) return add_stop(plane, false, first_worker, plane.rect);
    }
    for (std::size_t w = first_worker; w < stop; ++w)
      add_port(w, plane.role, {plane.tensor, sites[rank_of(w)], relative(plane.rect, plane.rect)});
  }

  void stage(std::size_t round, const Stop& stop) {
    const Ledger::Room room =
        ledger_.reserve(round, chore_.host, stop.dtype, stop.outbound,
                        chore_.plot.sites[stop.first_worker].position, stop.rect.area());
    for (std::size_t w = stop.first_worker; w < stop.first_worker + replicas_; ++w) {
      if (!tasks_[w]) continue;
      const Site site{chore_.plot.sites[w].position, room.first, stop.rect.columns.size(), 1};
      add_port(w, stop.role, {room.slab, site, relative(stop.rect, stop.whole)});
    }
    const Region in = region_of(stop.rect, stop.stack);
    if (stop.role != Role::kValues)
      return ledger_.ship(room, stop.tensor, {}, {stop.outbound ? in.reversed() : in});
    for (const Share* share : route_.wide_shares) {
      Regions regions;
      for (const Region& region : share->regions) {
        stop.outbound ? compose(in.reversed(), region, regions) : compose(region, in, regions);
      }
      ledger_.ship(room, share->tensor, share->fill, std::move(regions));
    }
  }

  PlannedTask finish(std::size_t worker) {
    PlannedTask planned = std::move(*tasks_[worker]);  // NOLINT(bugprone-unchecked-optional-access)
    const Site& site = chore_.plot.sites[worker];
    const Rect outer = blocks_.outer(rect_);
    planned.rank = rank_of(worker);
    planned.task = {.work = chore_.work,
                    .rule = rule_of(route_.job.coded.format),
                    .dtype = chore_.wide ? wide_dtype(ledger_, route_.job) : host_.dtype,
                    .rows = rect_.rows.size(),
                    .columns = rect_.columns.size(),
                    .block_rows = std::min(blocks_.rows.longest(), outer.rows.size()),
                    .block_columns = blocks_.columns.longest(),
                    .rows_before = rect_.rows.start - outer.rows.start,
                    .columns_before = rect_.columns.start - outer.columns.start};
    if (!chore_.wide)
      planned.values = {chore_.host, site.of(rect_, chore_.plot.rect), relative(rect_, rect_)};
    if (chore_.table && route_.gauge) {
      const Stack stack = route_.gauge->scales();
      const Rect entries = route_.gauge->over(rect_);
      planned.table = {*chore_.table,
                       Site{site.position, 0, stack.columns, 1}.of(entries, stack.all()),
                       relative(entries, entries)};
    }
    return planned;
  }

  const ConversionInputs& inputs_;
  Ledger& ledger_;
  const Chore& chore_;
  const Route& route_;
  Rect rect_;
  const Blocks& blocks_;
  const Operand& host_;
  std::size_t replicas_;
  std::vector<Entry> tasks_;  // By worker: for each site of the plot. None if it has nothing to do.
  std::vector<Stop> stops_;
};

/// Where to halve a range; nothing if it is one unit.
std::optional<std::int64_t> middle_of(Range range, const Ruler& ruler, bool whole_blocks) {
  const Range units = whole_blocks ? ruler.blocks_over(range) : range;
  if (units.size() < 2) return std::nullopt;
  const std::int64_t middle = units.start + units.size() / 2;
  return whole_blocks ? ruler.start_of(middle) : middle;
}

void add_slices(const ConversionInputs& inputs, Ledger& ledger, const Chore& chore,
                const Rect& rect) {
  Slice slice(inputs, ledger, chore, rect);
  const std::map<Rank, std::int64_t> bytes = slice.bytes();
  std::int64_t most = 0;
  for (const auto& [rank, count] : bytes) most = std::max(most, count);
  if (most > 0)
    check_scratch(inputs.operation, inputs.max_scratch,
                  least_staging(ledger, chore) * kStagingShare);

  if (most > std::max(ledger.staging_budget() / kSlicesPerRound, least_staging(ledger, chore))) {
    const bool whole = chore.work == Work::kEncode;
    std::array halves = {rect, rect};
    if (const auto row = middle_of(rect.rows, chore.route.blocks.rows, whole)) {
      halves[0].rows.stop = halves[1].rows.start = *row;
    } else if (const auto column = middle_of(rect.columns, chore.route.blocks.columns, whole)) {
      halves[0].columns.stop = halves[1].columns.start = *column;
    }
    if (halves[0] != rect) {
      for (const Rect& half : halves) add_slices(inputs, ledger, chore, half);
      return;
    }
    check_scratch(inputs.operation, inputs.max_scratch, most * kStagingShare);
  }
  slice.add_to(ledger.book(bytes));
}

}  // namespace

void add_chore(const ConversionInputs& inputs, Ledger& ledger, const Chore& chore,
               const Rect& rect) {
  for (const Rect& part : chore.route.blocks.cut_at_parts(rect))
    add_slices(inputs, ledger, chore, part);
}

}  // namespace shardmesh::quantize

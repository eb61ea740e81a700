#include "shardmesh/quantize/conversion_plan.h"

#include <algorithm>
#include <deque>

#include "shardmesh/core/batch_error.h"
#include "shardmesh/plan/plan.h"
#include "shardmesh/quantize/chores.h"
#include "shardmesh/quantize/rule.h"

namespace shardmesh::quantize {
namespace {

/// Plans jobs in groups whose tables of magnitudes fit in memory together. A group's rounds clear
/// the tables, then measure, then exchange the magnitudes and do the rest.
class Planner {
 public:
  explicit Planner(const ConversionInputs& inputs) : inputs_(inputs), ledger_(inputs) {}

  ConversionPlan plan() && {
    std::int64_t table_bytes = 0;
    for (const Job& job : inputs_.jobs) {
      std::optional<Route> route;
      for_tensor(job.request, inputs_.num_requests, [&] { route.emplace(inputs_, job); });
      Member member{std::move(*route)};
      const std::int64_t more = bytes_of_tables(member.route);
      check_scratch(inputs_.operation, inputs_.max_scratch, more * kTableShare);
      if (table_bytes + more > inputs_.max_scratch / kTableShare) {
        plan_group();
        table_bytes = 0;
      }
      table_bytes += more;
      group_.push_back(std::move(member));
    }
    plan_group();
    return std::move(ledger_).finish();
  }

 private:
  struct Member {
    Route route;
    // The tables: each device's own findings, and the result at the plain and at the coded end.
    std::optional<std::size_t> found;
    std::optional<std::size_t> at_plain;
    std::optional<std::size_t> at_coded;
  };

  /// The tensor whose devices measure.
  static std::size_t hub_of(const Route& route) {
    return route.narrow.empty() ? route.job.coded.codes : route.narrow[0].tensor;
  }

  std::int64_t bytes_of_tables(const Route& route) const {
    if (!route.gauge) return 0;
    const std::int64_t entries = route.gauge->scales().all().area();
    return 2 * ledger_.table_bytes(hub_of(route), entries) +
           ledger_.table_bytes(route.job.coded.codes, entries);
  }

  void plan_group() {
    const std::size_t clearing = ledger_.fence();
    for (Member& member : group_) {
      if (member.route.gauge) add_tables(member, clearing);
    }
    ledger_.fence();
    for (const Member& member : group_) {
      if (member.route.gauge) measure(member);
    }
    const std::size_t first = ledger_.fence();
    for (const Member& member : group_) {
      if (member.route.gauge) share_magnitudes(member, first);
      member.route.job.quantizes ? encode(member) : decode(member.route);
    }
    group_.clear();
    ledger_.drop_tables();
  }

  void add_tables(Member& member, std::size_t round) {
    const Route& route = member.route;
    const std::int64_t entries = route.gauge->scales().all().area();
    const std::size_t hub = hub_of(route);
    const std::size_t codes = route.job.coded.codes;
    member.found = ledger_.add_table(hub, entries, /*pending=*/true);
    member.at_plain = member.at_coded = ledger_.add_table(codes, entries, false);
    if (ledger_.operand(hub).layout.mesh() != ledger_.operand(codes).layout.mesh())
      member.at_plain = ledger_.add_table(hub, entries, false);

    std::vector<PlannedTask>& tasks = ledger_.round(round).tasks;
    const Placement& placement = ledger_.operand(hub).placement;
    for (std::int64_t position = 0; position < placement.size(); ++position) {
      if (placement[position].rank.process != inputs_.process) continue;
      tasks.push_back(
          {.rank = placement[position].rank,
           .task = {.work = Work::kClear, .rows = 1, .columns = entries},
           .table = PlannedPort{*member.found, {position, 0, 0, 1}, {{0, 1}, {0, entries}}}});
    }
  }

  void measure(const Member& member) {
    const Route& route = member.route;
    for (const auto& [tensor, plots] : route.narrow) {
      for (const Plot& plot : plots.all())
        add({route, Work::kMeasure, tensor, plot, false, member.found}, plot.rect);
    }
    if (route.narrow.empty()) add_wide(route, Work::kMeasure, member.found);
  }

  /// Also writes the scales that follow from the magnitudes alone.
  void share_magnitudes(const Member& member, std::size_t index) {
    const Route& route = member.route;
    Round& round = ledger_.round(index);
    round.inbound.push_back({*member.found, *member.at_coded});
    if (member.at_plain != member.at_coded)
      round.inbound.push_back({*member.found, *member.at_plain});

    const Coded& coded = route.job.coded;
    const bool global = !route.is_measured();
    const std::size_t tensor = global ? coded.global_scale : coded.scales;
    const Stack stack = route.gauge->scales();
    for (const Rect& written : route.written) {
      const Rect entries = route.gauge->over(written);
      for (const Plot* plot : (global ? *route.global_scales : route.scales).meeting(entries)) {
        const Rect part = plot->rect & entries;
        const Rect own{{0, part.rows.size()}, {0, part.columns.size()}};
        for (const Site& site : plot->sites) {
          const Rank& rank = ledger_.operand(tensor).placement[site.position].rank;
          if (rank.process != inputs_.process) continue;
          const Site table = Site{site.position, 0, stack.columns, 1}.of(part, stack.all());
          round.tasks.push_back({.rank = rank,
                                 .task = {.work = global ? Work::kGlobalScales : Work::kScales,
                                          .rule = rule_of(coded.format),
                                          .rows = own.rows.stop,
                                          .columns = own.columns.stop},
                                 .table = PlannedPort{*member.at_coded, table, own},
                                 .scales = {{tensor, site.of(part, plot->rect), own}}});
        }
      }
    }
  }

  void encode(const Member& member) {
    const Route& route = member.route;
    const Work work = route.is_measured() ? Work::kEncodeMeasured : Work::kEncode;
    for (const auto& [tensor, plots] : route.narrow) {
      for (const Plot& plot : plots.all())
        add_narrow({route, work, tensor, plot, false, member.at_plain});
    }
    add_wide(route, work, member.at_coded);
  }

  void decode(const Route& route) {
    for (const auto& [tensor, plots] : route.narrow) {
      for (const Plot& plot : plots.all())
        add_narrow({route, Work::kDecode, tensor, plot, false, {}});
    }
    add_wide(route, Work::kDecode, {});
  }

  /// Cuts the plot where the codes are cut, except inside a block that must be whole.
  void add_narrow(const Chore& chore) {
    const Route& route = chore.route;
    const auto usable = [&](const Rect& rect) {
      return chore.work == Work::kEncode ? route.blocks.inner(rect) : rect;
    };
    const Rect whole = usable(chore.plot.rect);
    if (whole.empty()) return;
    Rects parts;
    for (const Plot* plot : route.codes.meeting(route.bytes_of(whole)))
      add(chore, parts.emplace_back(usable(route.values_in(plot->rect) & whole)));
    if (area_of(parts) == whole.area()) return;
    for (const Rect& rest : subtract({whole}, parts)) add(chore, rest);
  }

  /// A block that must be whole goes to the devices that hold its first code.
  void add_wide(const Route& route, Work work, std::optional<std::size_t> table) {
    const auto edges = [](const Ruler& ruler, Range range) {
      return Range{ruler.next_edge(range.start), ruler.next_edge(range.stop)};
    };
    for (const Rect& rect : route.wide) {
      for (const Plot* plot : route.codes.meeting(route.bytes_of(rect))) {
        Rect own = route.values_in(plot->rect);
        if (work == Work::kEncode)
          own = {edges(route.blocks.rows, own.rows), edges(route.blocks.columns, own.columns)};
        add({route, work, route.job.coded.codes, *plot, true, table}, own & rect);
      }
    }
  }

  void add(const Chore& chore, const Rect& rect) { add_chore(inputs_, ledger_, chore, rect); }

  const ConversionInputs& inputs_;
  Ledger ledger_;
  std::deque<Member> group_;
};

}  // namespace

ConversionPlan plan_conversion(const ConversionInputs& inputs) { return Planner(inputs).plan(); }

}  // namespace shardmesh::quantize

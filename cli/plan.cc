#include "shardmesh/plan/plan.h"

#include <algorithm>
#include <future>
#include <numeric>

#include "shardmesh/cli/command.h"
#include "shardmesh/cli/device_table.h"
#include "shardmesh/cli/input.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/picture/cost.h"

namespace shardmesh::cli {
namespace {

constexpr const char* kDeviceLink = "400GB/s";
constexpr const char* kHostLink = "50GB/s";

DType dtype_of(const Arguments& arguments, const TidyText& source, const TidyText& target) {
  std::optional<DType> dtype;
  if (arguments.has("--dtype")) dtype = read_dtype(arguments["--dtype"]);
  for (const TidyText* text : {&source, &target}) {
    if (text->stated().dtype.empty()) continue;
    const DType stated = read_dtype(text->stated().dtype);
    if (dtype.value_or(stated) != stated) {
      fail("{} has dtype {}, but {} has {}; make them equal", text == &source ? "SRC" : "DST",
           name(stated), arguments.has("--dtype") ? "--dtype" : "SRC",
           name(dtype.value_or(stated)));
    }
    dtype = stated;
  }
  return dtype.value_or(DType::kFloat32);
}

/// Nothing if the text cannot be read so.
std::optional<Layout> try_to_read(const TidyText& text, NotationContext context,
                                  std::optional<Mesh> mesh) {
  context.mesh = std::move(mesh);
  context.on_note = nullptr;
  try {
    return read_layout(text, context);
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
}

/// A side that has no mesh, from its text or an option, takes the other's.
std::pair<Layout, Layout> read_sides(const Arguments& arguments, const TidyText& source,
                                     const TidyText& target, NotationContext context) {
  const std::optional<Mesh> given = context.mesh;
  std::optional<Mesh> for_target = given;
  if (arguments.has("--dst-mesh")) for_target = mesh_argument(arguments, "--dst-mesh");
  if (!given && !try_to_read(source, context, {})) {
    const std::optional<Layout> other = try_to_read(target, context, for_target);
    if (other && !other->is_single_device()) context.mesh = other->mesh();
  }
  const Layout from = layout_from("SRC", source, context);

  // The mesh that is made up for one HloSharding need not fit another's tiles.
  const bool is_made_up = !for_target && source.kind().notation == Notation::kHlo &&
                          !try_to_read(target, context, from.mesh()) &&
                          try_to_read(target, context, {});
  context.mesh = is_made_up ? std::nullopt : std::optional(for_target.value_or(from.mesh()));
  const Layout to = layout_from("DST", target, context);
  if (for_target && (arguments.has("--dst-mesh") || from.mesh().axes() != for_target->axes()))
    check_stated_mesh(to, *for_target);
  if (given && arguments.has("--dst-mesh")) check_stated_mesh(from, *given);
  return {from, to};
}

Plan make_plan(const Arguments& arguments, const Console& console) {
  const NotationContext given = context_argument(arguments, console);
  const TidyText source = text_argument(arguments, "SRC");
  const TidyText target = text_argument(arguments, "DST");
  const NotationContext context = target.complete(source.complete(given));
  if (!context.shape) throw UsageError("--shape is required, since neither text has a shape");
  const auto [from, to] = read_sides(arguments, source, target, context);
  PlanOptions options;
  if (arguments.has("--max-scratch"))
    options.max_scratch = bytes_argument(arguments, "--max-scratch");
  return plan(*context.shape, dtype_of(arguments, source, target), from, to, options,
              read_value("--hosts", load(arguments.get("--hosts", "1")), read_hosts));
}

std::int64_t speed_argument(const Arguments& arguments, const std::string& name,
                            const std::string& fallback) {
  return read_value(name, arguments.get(name, fallback), read_speed);
}

std::string format_seconds(double seconds) {
  if (seconds >= 1 || seconds == 0) return fmt::format("{:.4g} s", seconds);
  return seconds >= 1e-3 ? fmt::format("{:.3g} ms", seconds * 1e3)
                         : fmt::format("{:.3g} µs", seconds * 1e6);
}

std::string format_speed(std::int64_t speed) {
  return fmt::format("{:.4g} GB/s", static_cast<double>(speed) / 1e9);
}

class PlanReport {
 public:
  PlanReport(const Plan& plan, const LinkSpeeds& speeds)
      : plan_(plan),
        move_(plan.move(0)),
        bound_(least_bytes_received(move_)),
        resident_(most_resident_bytes(move_)),
        speeds_(speeds) {
    // Each of these walks every transfer, which takes seconds on thousands of devices.
    auto survey = std::async([&] { return plan.survey(); });
    traffic_ = plan.traffic();
    time_ = estimate_time(traffic_, speeds);
    survey_ = survey.get();
  }

  const Traffic& traffic() const { return traffic_; }

  void print_json() const {
    std::vector<JsonText> hosts;
    for (const auto& [pair, bytes] : traffic_.by_hosts) {
      hosts.push_back(
          JsonText::object({{"from", pair.first}, {"to", pair.second}, {"bytes", bytes}}));
    }
    Console::print_json({{"src", move_.from.layout.to_short_string()},
                         {"dst", move_.to.layout.to_short_string()},
                         {"shape", move_.shape},
                         {"dtype", name(move_.from.dtype)},
                         {"steps", survey_.steps},
                         {"rounds", plan_.rounds().size()},
                         {"bytes_sent", traffic_.bytes_sent},
                         {"bytes_received", traffic_.bytes_received},
                         {"lower_bound", bound_},
                         {"bytes_inside_hosts", traffic_.bytes_inside_hosts},
                         {"bytes_between_hosts", traffic_.bytes_between_hosts},
                         {"host_traffic", hosts},
                         {"scratch_bytes", survey_.scratch_bytes},
                         {"peak_bytes", resident_ + survey_.scratch_bytes},
                         {"estimate", JsonText::object({{"seconds", seconds()},
                                                        {"device_link", speeds_.device},
                                                        {"host_link", speeds_.host}})}});
  }

  void print(const Console& console, bool all) const {
    std::vector<Row> facts = {
        {"from", move_.from.layout.summary()},
        {"to", move_.to.layout.summary()},
        {"tensor",
         fmt::format("{} {}, {}", name(move_.from.dtype), to_string(move_.shape),
                     format_bytes(num_elements(move_.shape) * size_of(move_.from.dtype)))}};
    if (survey_.steps.empty()) facts.push_back({"steps", "none"});
    for (std::size_t i = 0; i < survey_.steps.size(); ++i) {
      facts.push_back({i == 0 ? "steps" : "", fmt::format("{}. {}", i + 1, survey_.steps[i])});
    }
    if (plan_.rounds().size() > 1) {
      facts.push_back({"", fmt::format("in {} rounds, to stay under the cap on scratch",
                                       plan_.rounds().size())});
    }
    facts.insert(
        facts.end(),
        {{"traffic", format_bytes(traffic_.total_bytes()) + describe_bound()},
         {"", fmt::format("{} inside hosts, {} between hosts",
                          format_bytes(traffic_.bytes_inside_hosts),
                          format_bytes(traffic_.bytes_between_hosts))},
         {"memory", fmt::format("at most {} on a device: {} of shards, {} of scratch",
                                format_bytes(resident_ + survey_.scratch_bytes),
                                format_bytes(resident_), format_bytes(survey_.scratch_bytes))},
         {"estimate", fmt::format("{}, bound by {} links; not measured, and without latency",
                                  format_seconds(seconds()),
                                  time_.host_seconds > time_.device_seconds ? "host" : "device")},
         {"", fmt::format("assumes {} for each device and {} for each host",
                          format_speed(speeds_.device), format_speed(speeds_.host))}});
    console.print_facts(facts);
    print_devices(console, all);
    if (move_.from.placement.num_hosts() > 1 || move_.to.placement.num_hosts() > 1 ||
        traffic_.bytes_between_hosts > 0) {
      Console::print('\n' + to_terminal(traffic_, console.style()));
    }
  }

 private:
  double seconds() const { return std::max(time_.device_seconds, time_.host_seconds); }

  std::string describe_bound() const {
    if (!bound_) return "; no lower bound is worked out for pending reductions";
    const std::int64_t least = std::accumulate(bound_->begin(), bound_->end(), std::int64_t{0});
    if (least == traffic_.total_bytes()) return ", which is the lower bound";
    return ", against a lower bound of " + format_bytes(least);
  }

  /// The source's devices, then those that only the destination has.
  void print_devices(const Console& console, bool all) const {
    const Placement& from = move_.from.placement;
    const Placement& to = move_.to.placement;
    std::vector<Slot> slots = from.slots();
    for (const Slot& slot : to.slots()) {
      if (!from.find(slot)) slots.push_back(slot);
    }
    const Dims from_numbers = device_numbers(move_.from.layout.mesh());
    const Dims to_numbers = device_numbers(move_.to.layout.mesh());
    print_device_table(
        console, {"device", "host", "sends", "receives", "lower bound"}, std::ssize(slots), all,
        [&](std::int64_t i) -> Row {
          const std::optional<std::int64_t> target = to.find(slots[i]);
          const bool is_source = i < from.size();
          return {std::to_string(is_source ? from_numbers[i] : to_numbers[target.value_or(0)]),
                  std::to_string(slots[i].host),
                  is_source ? format_bytes(traffic_.bytes_sent[i]) : "-",
                  target ? format_bytes(traffic_.bytes_received[*target]) : "-",
                  target && bound_ ? format_bytes((*bound_)[*target]) : "-"};
        });
  }

  const Plan& plan_;
  const Move& move_;
  Traffic traffic_;
  std::optional<Dims> bound_;
  std::int64_t resident_;
  Plan::Survey survey_;
  LinkSpeeds speeds_;
  TimeEstimate time_;
};

ExitCode run_plan(const Arguments& arguments, const Console& console) {
  const LinkSpeeds speeds{speed_argument(arguments, "--device-link", kDeviceLink),
                          speed_argument(arguments, "--host-link", kHostLink)};
  const Plan plan = make_plan(arguments, console);
  const PlanReport report(plan, speeds);
  if (arguments.has("--svg")) {
    write_file(arguments["--svg"], to_svg(plan.move(0), report.traffic()));
    if (arguments["--svg"] == "-") return kSuccess;
  }
  if (arguments.has("--json")) {
    report.print_json();
  } else {
    report.print(console, arguments.has("--all"));
  }
  return kSuccess;
}

}  // namespace

Command plan_command() {
  return {
      .name = "plan",
      .summary = "Say what a relayout moves, and what it costs",
      .parameters = with_context_parameters(
          {{"SRC", "", "The layout that the tensor has"},
           {"DST", "", "The layout that it gets; on SRC's mesh if it names none"},
           {"--shape", "SHAPE", "The tensor's shape, unless a text has it"},
           {"--dtype", "DTYPE", "The tensor's dtype (default: a text's, or float32)"},
           {"--hosts", "HOSTS", "How many hosts share the devices, or each device's (default: 1)"},
           {"--max-scratch", "SIZE",
            fmt::format("The cap on staging memory (default: {})",
                        format_bytes(kDefaultMaxScratch))},
           {"--device-link", "SPEED", fmt::format("Each device's link (default: {})", kDeviceLink)},
           {"--host-link", "SPEED", fmt::format("Each host's link (default: {})", kHostLink)},
           {"--svg", "FILE", "Also write a picture to a file; - prints only that"},
           {"--all", "", "List every device, however many"},
           {"--dst-mesh", "MESH", "Like --mesh, for DST alone"}}),
      .examples = {"'x=8:[x,_]' '[_,x]' --shape 8192,8192 --dtype bf16 --hosts 2",
                   "'fsdp=8:[fsdp,_]' 'dp=2,tp=4:[_,tp]' --shape 4096x4096 --max-scratch 8MiB"},
      .run = run_plan};
}

}  // namespace shardmesh::cli

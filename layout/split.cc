#include "shardmesh/layout/split.h"

#include <algorithm>
#include <numeric>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/scanner.h"
#include "shardmesh/core/text.h"

namespace shardmesh {
namespace {

void check_parts(std::string_view field, const Dims& parts) {
  std::int64_t total = 0;
  for (const std::int64_t part : parts) {
    if (part < 0) fail("Split: {} holds {}; each is 0 or more", field, part);
    if (part > limits::kTensorBytes - total) {
      fail("Split: the sum of {} overflows the limit of 2^60; check them", field);
    }
    total += part;
  }
}

void check_block(std::int64_t block) {
  if (block < 1 || block > limits::kTensorBytes) {
    fail("Split: block is {}; give the elements in one block, from 1 to 2^60", block);
  }
}

void check_ranges(const std::vector<std::vector<Range>>& pieces) {
  std::vector<std::pair<Range, std::size_t>> all;
  for (std::size_t piece = 0; piece < pieces.size(); ++piece) {
    Range last;
    for (const Range range : pieces[piece]) {
      if (range.start < 0 || range.stop < range.start || range.stop > limits::kTensorBytes) {
        fail("Split: piece {} has the range {}:{}; give a start and then a stop, from 0 to 2^60",
             piece, range.start, range.stop);
      }
      if (range.empty()) continue;
      if (range.start < last.start) {
        fail("Split: piece {} has {}:{} after {}:{}; list its ranges in ascending order", piece,
             range.start, range.stop, last.start, last.stop);
      }
      all.emplace_back(last = range, piece);
    }
  }
  if (std::ssize(all) > limits::kSegments) {
    fail("Split: there are more than {} ranges; use fewer, or a rule", limits::kSegments);
  }
  std::ranges::stable_sort(all, {}, [](const auto& entry) { return entry.first.start; });
  std::pair<Range, std::size_t> before;
  for (const auto& [range, piece] : all) {
    if (range.start > before.first.stop) {
      fail("Split: the ranges leave a gap at {}:{}; give every index to one piece",
           before.first.stop, range.start);
    }
    if (range.start < before.first.stop) {
      fail("Split: {}:{} of piece {} overlaps {}:{} of piece {}; give every index to one piece",
           range.start, range.stop, piece, before.first.start, before.first.stop, before.second);
    }
    before = {range, piece};
  }
}

std::string spell_ranges(const std::vector<std::vector<Range>>& pieces) {
  std::string out = "ranges=";
  for (const std::vector<Range>& ranges : pieces) {
    if (ranges.empty()) out += "0:0+";
    for (const Range range : ranges) out += fmt::format("{}:{}+", range.start, range.stop);
    out.back() = '/';
  }
  out.pop_back();
  return out;
}

}  // namespace

std::string_view name(SplitRule rule) { return kSplitRules.at(static_cast<std::size_t>(rule)); }

SplitRule parse_split_rule(std::string_view text) {
  return static_cast<SplitRule>(choose("split rule", text, kSplitRules));
}

bool Split::has_default_options() const {
  return rule == SplitRule::kNested && sizes.empty() && block == 1 && segments.empty() && !repeat &&
         blocks.empty() && ranges.empty();
}

bool Split::scatters() const {
  return segments.size() > 1 || rule == SplitRule::kCyclic || rule == SplitRule::kZigzag ||
         std::ranges::any_of(ranges, [](const auto& own) { return own.size() > 1; });
}

std::optional<std::int64_t> Split::fixed_size() const {
  if (!ranges.empty()) {
    std::int64_t size = 0;
    for (const std::vector<Range>& own : ranges) {
      for (const Range range : own) size += range.size();
    }
    return size;
  }
  const Dims& parts = sizes.empty() ? segments : sizes;
  if (parts.empty()) return std::nullopt;
  return std::accumulate(parts.begin(), parts.end(), std::int64_t{0});
}

void Split::check() const {
  check_block(block);
  std::ranges::for_each(blocks, check_block);
  if (!blocks.empty() && (blocks.size() != segments.size() || block != 1)) {
    fail("Split: there are {} blocks for {} segments; give one for each, or one for all",
         blocks.size() + (block != 1 ? 1 : 0), segments.size());
  }
  check_ranges(ranges);
  check_parts("sizes", sizes);
  check_parts("segments", segments);
  if (axes.empty() && !has_default_options()) {
    fail("Split: options are set, but no mesh axis is; name an axis, or leave the dimension whole");
  }
  if (wildcard != Wildcard::kNone && !axes.empty()) {
    fail("Split: 'any' and 'match' stand alone; drop the axis {}", quote(axes[0]));
  }
  const bool has_rule = rule != SplitRule::kNested || block != 1 || !segments.empty() || repeat;
  if (!sizes.empty() && has_rule) {
    fail(
        "Split: sizes fixes every piece, so rule, block, segments and repeat cannot go with it; "
        "drop one or the other");
  }
  if (!ranges.empty() && (has_rule || !sizes.empty())) {
    fail("Split: ranges fixes every piece, so no other option can go with it; drop the others");
  }
  if (repeat && (rule == SplitRule::kCyclic || rule == SplitRule::kZigzag)) {
    fail("Split: repeat cannot go with the rule '{}'; drop one or the other", name(rule));
  }
}

std::string Split::to_string() const {
  if (wildcard != Wildcard::kNone) return wildcard == Wildcard::kAny ? "any" : "match";
  if (axes.empty()) return "_";
  std::string out;
  for (const std::string& axis : axes) out += (out.empty() ? "" : "*") + spell_name(axis);
  std::vector<std::string> options;
  if (rule != SplitRule::kNested) options.emplace_back(name(rule));
  if (!sizes.empty()) options.push_back(fmt::format("sizes={}", fmt::join(sizes, "+")));
  if (block != 1) options.push_back(fmt::format("block={}", block));
  if (!blocks.empty()) options.push_back(fmt::format("block={}", fmt::join(blocks, "+")));
  if (!ranges.empty()) options.push_back(spell_ranges(ranges));
  if (!segments.empty()) options.push_back(fmt::format("segments={}", fmt::join(segments, "+")));
  if (repeat) options.emplace_back("repeat");
  return options.empty() ? out : fmt::format("{}({})", out, fmt::join(options, ","));
}

Split split_from_spec(std::string_view spec) {
  if (spec == "unsharded") return {};
  if (spec == "any") return {.wildcard = Wildcard::kAny};
  if (spec == "match") return {.wildcard = Wildcard::kMatch};
  return {.axes = {std::string(spec)}};
}

std::string_view spec_of(const Split& split) {
  if (!split.axes.empty()) return split.axes[0];
  if (split.wildcard == Wildcard::kNone) return "unsharded";
  return split.wildcard == Wildcard::kAny ? "any" : "match";
}

}  // namespace shardmesh

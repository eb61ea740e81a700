#include "shardmesh/kernels/rule.h"

#include <algorithm>
#include <array>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/scanner.h"
#include "shardmesh/core/text.h"

namespace shardmesh::kernels {
namespace {

constexpr std::string_view kEllipsis = "...";
constexpr std::size_t kMostOperands = 64;

std::int64_t uses(const Rule::Operand& operand, std::string_view name) {
  return std::count(operand.dims.begin(), operand.dims.end(), name);
}

std::int64_t most_uses(const std::vector<Rule::Operand>& operands, std::string_view name) {
  std::int64_t most = 0;
  for (const Rule::Operand& operand : operands) most = std::max(most, uses(operand, name));
  return most;
}

std::string describe(const Rule::Operand& operand) {
  return fmt::format("{} ({})", operand.label, fmt::join(operand.dims, ", "));
}

std::vector<Rule::Operand> read_operands(Scanner& in, std::string_view role, bool words) {
  std::vector<Rule::Operand> operands;
  do {
    Rule::Operand& operand = operands.emplace_back();
    operand.label = fmt::format("{} {}", role, operands.size() - 1);
    for (in.skip_spaces();; in.skip_spaces()) {
      if (in.accept(kEllipsis)) {
        operand.dims.emplace_back(kEllipsis);
        continue;
      }
      const std::string_view word = in.word();
      if (word.empty()) break;
      const std::size_t step = words ? word.size() : 1;
      for (std::size_t at = 0; at < word.size(); at += step) {
        operand.dims.emplace_back(word.substr(at, step));
      }
    }
  } while (in.accept(","));
  return operands;
}

/// Whether spaces stand between two names, and not only around the punctuation.
bool has_words(std::string_view text) {
  bool after_name = false;
  bool spaced = false;
  for (const char c : text) {
    if (c == ' ') {
      spaced = true;
      continue;
    }
    const bool in_name = c != ',' && c != '-' && c != '>';
    if (in_name && after_name && spaced) return true;
    after_name = in_name;
    spaced = false;
  }
  return false;
}

/// The extents that "..." stands for, innermost first.
Dims broadcast_extents(std::string_view operation, const std::vector<Rule::Operand>& inputs,
                       std::span<const Dims> shapes) {
  Dims extents;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const std::vector<std::string>& dims = inputs[i].dims;
    const std::size_t before = std::find(dims.begin(), dims.end(), kEllipsis) - dims.begin();
    const bool open = before < dims.size();
    const std::size_t named = dims.size() - (open ? 1 : 0);
    if (open ? shapes[i].size() < named : shapes[i].size() != named) {
      fail("{}: {} has shape {}; give it {}{} dimensions", operation, describe(inputs[i]),
           to_string(shapes[i]), open ? "at least " : "", named);
    }
    const std::size_t more = shapes[i].size() - named;
    extents.resize(std::max(extents.size(), more), 1);
    for (std::size_t k = 0; k < more; ++k) {
      const std::int64_t extent = shapes[i][before + more - 1 - k];
      if (extents[k] == 1) extents[k] = extent;
      if (extent == 1 || extent == extents[k]) continue;
      fail("{}: {} has shape {}, whose {} does not broadcast with an earlier input's {}", operation,
           describe(inputs[i]), to_string(shapes[i]), extent, extents[k]);
    }
  }
  return extents;
}

}  // namespace

Sharding Sharding::parse(std::string_view text) {
  constexpr std::array<std::string_view, 6> kNames = {"whole", "parallel", "sum",
                                                      "prod",  "min",      "max"};
  const std::size_t index = choose("sharding", text, kNames);
  if (index < kReduced) return {static_cast<Kind>(index)};
  return {kReduced, parse_reduction(text)};
}

Dims Signature::shape(const Operand& operand) const {
  Dims shape;
  for (const std::size_t index : operand) shape.push_back(dimensions[index].extent);
  return shape;
}

Rule::Rule(std::string_view operation, std::vector<Operand> inputs, std::vector<Operand> outputs,
           const std::map<std::string, Sharding>& shardings)
    : inputs_(std::move(inputs)), outputs_(std::move(outputs)) {
  if (outputs_.empty() || inputs_.size() + outputs_.size() > kMostOperands) {
    fail("{}: there are {} inputs and {} outputs; have an output, and at most {} in all", operation,
         inputs_.size(), outputs_.size(), kMostOperands);
  }
  for (const auto* operands : {&inputs_, &outputs_}) {
    for (const Operand& operand : *operands) {
      if (std::ssize(operand.dims) > limits::kTensorRank || uses(operand, kEllipsis) > 1) {
        fail("{}: {} has too many dimensions; use '...' once at most, and {} names", operation,
             operand.label, limits::kTensorRank);
      }
      for (const std::string& name : operand.dims) {
        if (name == kEllipsis || index_of(name) < dimensions_.size()) continue;
        const std::int64_t extent = parse_integer(name).value_or(Dimension::kUnknown);
        dimensions_.push_back({name, {}, std::max(extent, Dimension::kUnknown)});
      }
    }
  }
  if (most_uses(outputs_, kEllipsis) > most_uses(inputs_, kEllipsis)) {
    fail("{}: an output has '...', but no input has; name its dimensions", operation);
  }
  for (const auto& [name, sharding] : shardings) {
    const std::int64_t in_inputs = most_uses(inputs_, name);
    if (in_inputs + most_uses(outputs_, name) == 0) {
      fail("{}: {} is not the name of any dimension; check its spelling", operation, quote(name));
    }
    if (sharding.kind == Sharding::kReduced && sharding.reduction == Reduction::kAvg) {
      fail("{}: averages of uneven shards do not combine; reduce by sum, and divide", operation);
    }
    if (in_inputs != 1 || most_uses(outputs_, name) > 1 || parse_integer(name)) continue;
    (name == kEllipsis ? ellipsis_ : dimensions_[index_of(name)].sharding) = sharding;
  }
  for (const Dimension& dimension : dimensions_) check_outputs(operation, dimension);
  check_outputs(operation, {std::string(kEllipsis), ellipsis_});
}

void Rule::check_outputs(std::string_view operation, const Dimension& dimension) const {
  const Sharding& sharding = dimension.sharding;
  for (const Operand& output : outputs_) {
    if (sharding.kind == Sharding::kWhole || uses(output, dimension.name) > 0) continue;
    if (sharding.kind == Sharding::kParallel) {
      fail("{}: {} is parallel, but {} lacks it; make it whole, or name its reduction", operation,
           quote(dimension.name), describe(output));
    }
    for (const Dimension& other : dimensions_) {
      if (other.sharding.kind == Sharding::kReduced && uses(output, other.name) == 0 &&
          other.sharding.reduction != sharding.reduction) {
        fail("{}: {} is reduced over {} and {} in different ways; make one of them whole",
             operation, describe(output), quote(dimension.name), quote(other.name));
      }
    }
  }
}

Rule Rule::parse(std::string_view text, Reduction reduction,
                 const std::vector<std::string>& whole) {
  constexpr std::string_view kOperation = "rule";
  constexpr std::size_t kLongest = std::size_t{1} << 16;
  if (text.size() > kLongest) {
    fail("{}: it has {} bytes, past the limit of {}; use shorter names", kOperation, text.size(),
         kLongest);
  }
  Scanner in(kOperation, text);
  const bool words = has_words(text);
  std::vector<Operand> inputs = read_operands(in, "input", words);
  in.expect("->");
  std::vector<Operand> outputs = read_operands(in, "output", words);
  in.expect_end();

  std::map<std::string, Sharding> shardings;
  for (const Operand& input : inputs) {
    for (const std::string& name : input.dims) shardings[name] = {Sharding::kReduced, reduction};
  }
  for (const std::string& given : whole) {
    if (words || given == kEllipsis) {
      shardings[given] = {};
      continue;
    }
    for (const char letter : given) shardings[std::string(1, letter)] = {};
  }
  return {kOperation, std::move(inputs), std::move(outputs), shardings};
}

std::size_t Rule::index_of(std::string_view name) const {
  return std::find_if(dimensions_.begin(), dimensions_.end(),
                      [&](const Dimension& each) { return each.name == name; }) -
         dimensions_.begin();
}

Signature Rule::bind(std::string_view operation, std::span<const Dims> shapes) const {
  if (shapes.size() != inputs_.size()) {
    fail("{}: the rule has {} inputs, but {} are given; pass one for each", operation,
         inputs_.size(), shapes.size());
  }
  Signature signature{dimensions_};
  std::vector<Dimension>& all = signature.dimensions;
  const Dims extents = broadcast_extents(operation, inputs_, shapes);
  for (const std::int64_t extent : extents) all.push_back({"...", ellipsis_, extent});
  const std::size_t stretched = all.size();
  all.push_back({"1", {}, 1});

  const auto expand = [&](const Operand& operand, std::size_t more) {
    Signature::Operand indices;
    for (const std::string& name : operand.dims) {
      if (name != kEllipsis) {
        indices.push_back(index_of(name));
        continue;
      }
      for (std::size_t k = more; k-- > 0;) indices.push_back(dimensions_.size() + k);
    }
    return indices;
  };
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const Dims& shape = shapes[i];
    Signature::Operand indices = expand(inputs_[i], shape.size() + 1 - inputs_[i].dims.size());
    for (std::size_t d = 0; d < shape.size(); ++d) {
      Dimension& dimension = all[indices[d]];
      if (dimension.extent == Dimension::kUnknown) dimension.extent = shape[d];
      if (dimension.extent == shape[d]) continue;
      if (indices[d] < dimensions_.size()) {
        fail("{}: {} has shape {}, but {} is {}; make them agree", operation, describe(inputs_[i]),
             to_string(shape), quote(dimension.name), dimension.extent);
      }
      indices[d] = stretched;
    }
    signature.inputs.push_back(std::move(indices));
  }
  for (const Operand& output : outputs_)
    signature.outputs.push_back(expand(output, extents.size()));
  return signature;
}

}  // namespace shardmesh::kernels

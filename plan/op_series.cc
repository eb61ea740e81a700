#include "shardmesh/plan/op_series.h"

#include "shardmesh/plan/rounds.h"

namespace shardmesh {
namespace {

/// A large op gains nothing by joining others. Nor does one of many short rows, which a back end
/// moves best together with its neighbours as they are.
bool is_worth_joining(const OpSketch& op) {
  constexpr std::int64_t kTinyBytes = 2048;
  constexpr std::int64_t kShortRowBytes = 128;
  const std::int64_t bytes = op.part.size() * size_of(op.to);
  return bytes <= kTinyBytes ||
         (bytes < kOwnMessageBytes && op.extent->back() * size_of(op.to) >= kShortRowBytes);
}

std::vector<Operand> copies(const std::vector<OperandRef>& references) {
  std::vector<Operand> operands;
  operands.reserve(references.size());
  for (const OperandRef& operand : references)
    operands.push_back({operand.address, *operand.strides});
  return operands;
}

}  // namespace

bool OpSeries::continues(const OpSketch& op) {
  if (op.extent != first_.extent || op.part != first_.part || op.from != first_.from ||
      op.to != first_.to || op.reduction != first_.reduction || op.fill != first_.fill ||
      op.sources.size() != first_.sources.size() ||
      op.destinations.size() != first_.destinations.size()) {
    return false;
  }
  if (count_ == 1) {
    if (!is_worth_joining(op)) return false;
    steps_.resize(op.sources.size() + op.destinations.size());
  }
  std::int64_t* step = steps_.data();
  const auto follow = [&](const std::vector<OperandRef>& now,
                          const std::vector<OperandRef>& first) {
    for (std::size_t i = 0; i < now.size(); ++i, ++step) {
      const std::int64_t distance = now[i].address.offset - first[i].address.offset;
      if (count_ == 1) *step = distance;
      if (now[i].address.base != first[i].address.base || now[i].strides != first[i].strides ||
          distance != count_ * *step) {
        return false;
      }
    }
    return true;
  };
  return follow(op.sources, first_.sources) && follow(op.destinations, first_.destinations);
}

void OpSeries::add(const OpSketch& op, std::vector<BoxOp>& out) {
  if (count_ == 0 || &out != out_ || !continues(op)) {
    flush();
    first_ = op;
    out_ = &out;
  }
  ++count_;
}

void OpSeries::flush() {
  if (count_ == 0) return;
  const std::size_t before = out_->size();
  append_part(
      {*first_.extent, copies(first_.sources), copies(first_.destinations), first_.from, first_.to,
       first_.reduction, first_.fill != nullptr ? std::optional(*first_.fill) : std::nullopt},
      first_.part, *out_);
  for (std::size_t i = before; count_ > 1 && i < out_->size(); ++i) {
    BoxOp& op = (*out_)[i];
    const std::int64_t* step = steps_.data();
    op.extent.insert(op.extent.begin(), count_);
    op.for_each_operand([&](Operand& o) { o.strides.insert(o.strides.begin(), *step++); });
    op.merge_dims();
  }
  count_ = 0;
}

}  // namespace shardmesh

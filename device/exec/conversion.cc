#include "shardmesh/device/exec/conversion.h"

#include <algorithm>

#include "shardmesh/core/contains.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/device/exec/borrowed.h"

namespace shardmesh {
namespace {

/// Two mosaics, such that a copy from one to the other pairs what `regions` pair.
std::pair<std::shared_ptr<const Mosaic>, std::shared_ptr<const Mosaic>> mosaics_of(
    const Regions& regions, const std::optional<Fill>& fill) {
  std::vector<Mosaic::Patch> from;
  std::vector<Mosaic::Patch> to;
  std::int64_t total = 0;
  for (const Region& region : regions) {
    from.push_back({region.to_dense(total), 0, fill});
    to.push_back({region.reversed().to_dense(total)});
    total += region.num_elements();
  }
  return {std::make_shared<const Mosaic>(Dims{total}, std::move(from)),
          std::make_shared<const Mosaic>(Dims{total}, std::move(to))};
}

End end_of(const DTensor& tensor, std::shared_ptr<const Mosaic> mosaic) {
  End end(tensor);
  end.mosaic = std::move(mosaic);
  return end;
}

}  // namespace

Conversion::Conversion(std::shared_ptr<const Session> session, std::string name,
                       const QuantizedBatch& batch, const Executable::Options& options)
    : session_(std::move(session)), name_(std::move(name)), names_(options.plan.names) {
  const ProfilerRange range("plan", name_);
  const std::int64_t cap = options.plan.max_scratch.value_or(kDefaultMaxScratch);
  if (cap < 0) fail("{}: max_scratch is {}; give a number of bytes, 0 or more", name_, cap);
  const auto lack_of = [&](std::int64_t tried) -> std::optional<std::int64_t> {
    try {
      plan(batch, options, tried);
      return std::nullopt;
    } catch (const TooLittleScratch& error) {
      return error.least();
    }
  };
  if (!lack_of(cap)) return;
  // Each part that finds too little says only what it needs itself, and more scratch makes larger
  // rounds, which may need more still. The first cap that fits serves for any larger one.
  std::int64_t least = 0;
  while (const std::optional<std::int64_t> more = lack_of(least)) least = *more;
  check_scratch(name_, cap, least);
}

void Conversion::plan(const QuantizedBatch& batch, const Executable::Options& options,
                      std::int64_t cap) {
  scratch_.clear();
  scratch_bytes_.clear();
  blanks_.clear();
  steps_.clear();
  std::vector<quantize::Operand> operands;
  for (const DTensor& tensor : batch.tensors()) {
    operands.push_back({tensor.shape(), tensor.dtype(), tensor.layout(),
                        session_->bind(name_, tensor.layout().mesh())->placement});
    for (const DTensorForm::Component& component : tensor.form()->components) {
      if (!contains(memories_, component.form.memory)) memories_.push_back(component.form.memory);
    }
  }
  const std::size_t first_blank = operands.size();
  for (std::size_t t = 0; t < first_blank; ++t) {
    const quantize::Operand tensor = operands[t];
    const auto found =
        std::find_if(operands.begin() + static_cast<std::ptrdiff_t>(first_blank), operands.end(),
                     [&](const auto& blank) { return blank.placement == tensor.placement; });
    blanks_.push_back(found - operands.begin());
    if (found != operands.end()) continue;
    const Layout layout = tensor.layout.is_single_device()
                              ? tensor.layout
                              : Layout::replicated(tensor.layout.mesh(), 1);
    operands.push_back({{0}, DType::kFloat32, layout, tensor.placement});
    add_scratch({operands.back(), Dims(tensor.placement.size())});
  }

  const Orders orders =
      read_orders(name_, batch, operands, [&](std::size_t t) { return blanks_[t]; });
  quantize::ConversionPlan plan = quantize::plan_conversion(
      {name_, operands, orders.jobs, batch.requests().size(), cap, session_->self()});
  for (const quantize::Staging& staging : plan.stagings) add_scratch(staging);

  const auto ship = [&](const std::vector<quantize::Shipment>& shipments) {
    for (const auto& [from, to, fill, regions] : shipments) {
      Copy& copy = steps_.back().copies.emplace_back(Copy{from, to});
      if (regions) std::tie(copy.from_mosaic, copy.to_mosaic) = mosaics_of(*regions, fill);
    }
  };
  const auto is_plain = [](const Request& request) { return !request.has_quantized(); };
  steps_.emplace_back().opens =
      session_->links() != nullptr || std::ranges::any_of(batch.requests(), is_plain);
  for (std::size_t b = first_blank; steps_[0].opens && b < operands.size(); ++b)
    steps_[0].copies.push_back({b, b});
  ship(orders.copies);
  for (quantize::Round& round : plan.rounds) {
    if (&round != plan.rounds.data()) steps_.emplace_back();
    ship(round.inbound);
    steps_.back().tasks = std::move(round.tasks);
    steps_.emplace_back();
    ship(round.outbound);
  }

  std::vector<DTensor> tensors = batch.tensors();
  for (const Scratch& scratch : scratch_)
    tensors.emplace_back(scratch.form, std::vector<DTensor::Storage>());
  const std::int64_t share =
      plan.stagings.empty() && steps_.size() <= 2 ? 1 : quantize::kEngineShare;
  Executable::Options own = options;
  own.plan.max_scratch = engine_scratch_ = cap / share;
  own.plan.label = Hasher().add(options.plan.label).add(batch.label()).add(cap).value();
  own.plan.names = nullptr;
  for (Step& step : steps_) {
    if (step.copies.empty()) continue;
    try {
      step.executable =
          std::make_unique<Executable>(session_, name_, requests_of(step, batch, tensors), own);
    } catch (const TooLittleScratch& error) {
      check_scratch(name_, cap, error.least() * share);
      throw;
    }
  }
}

void Conversion::add_scratch(const quantize::Staging& staging) {
  const auto& [shape, dtype, layout, placement] = staging.operand;
  const auto form = Recipe(name_, *session_, shape, dtype, layout).form();
  Dims offsets;
  for (const DTensorForm::Component& component : form->components) {
    offsets.push_back(staging.offsets[component.position]);
    std::int64_t& bytes = scratch_bytes_[component.form.memory];
    bytes = std::max(bytes, offsets.back() + num_elements(component.form.shape) * size_of(dtype));
  }
  scratch_.push_back({form, std::move(offsets)});
}

std::vector<Request> Conversion::requests_of(const Step& step, const QuantizedBatch& batch,
                                             const std::vector<DTensor>& tensors) const {
  std::vector<Request> requests;
  const auto add = [&](const Copy& copy) {
    const DTensor& out = tensors[copy.to];
    requests.push_back({end_of(tensors[copy.from], copy.from_mosaic), end_of(out, copy.to_mosaic),
                        out.layout(), out.dtype()});
  };
  for (std::size_t r = 0; step.opens && r < batch.requests().size(); ++r) {
    const std::size_t blank = blanks_[batch.outs(r)[0]];
    batch.requests()[r].has_quantized() ? add({blank, blank})
                                        : requests.push_back(batch.requests()[r]);
  }
  std::ranges::for_each(step.copies, add);
  return requests;
}

std::int64_t Conversion::cost() const {
  std::size_t bytes = 0;
  for (const Step& step : steps_) {
    bytes +=
        step.tasks.size() * (sizeof(quantize::PlannedTask) + 2 * sizeof(quantize::PlannedPort));
    if (step.executable) bytes += step.executable->cost();
  }
  return static_cast<std::int64_t>(bytes);
}

void Conversion::check_borrowed(std::span<const Request> requests) const {
  shardmesh::check_borrowed(name_, names_.get(), steps_[0].executable.get(), requests);
}

}  // namespace shardmesh

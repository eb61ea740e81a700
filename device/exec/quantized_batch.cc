#include "shardmesh/device/exec/quantized_batch.h"

#include <algorithm>
#include <map>

#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/quantize/recode.h"
#include "shardmesh/quantize/route.h"

namespace shardmesh {
namespace {

using quantize::Coded;

Coded coded_of(const Quantized& tensor, std::size_t number) {
  return {tensor.shape(), tensor.format(), number, number + 1, number + 2};
}

Mosaic mosaic_of(const End& end) { return end.mosaic ? *end.mosaic : Mosaic::whole(end.shape()); }

/// All that a batch writes to one quantised tensor.
struct Destination {
  quantize::Job job;
  std::vector<quantize::CodedShare> coded;
  Regions regions;
};

void check_ends(std::string_view operation, const Request& request) {
  for (const End* end : {&request.source, &request.out}) {
    if (!end->quantized.empty() || is_float(end->dtype())) continue;
    fail(
        "{}: a quantised tensor holds real numbers, but the {} has dtype {}; use a floating-point "
        "one",
        operation, end == &request.out ? "destination" : "source", name(end->dtype()));
  }
}

void check_destination(std::string_view operation, const Destination& destination) {
  const Coded& coded = destination.job.coded;
  const quantize::Stack stack = quantize::Blocks(coded.shape, kByTensor).values();
  if (area_of(quantize::rects_of(destination.regions, stack)) !=
      quantize::count_elements(destination.regions)) {
    fail("{}: the destinations name a value of a quantised tensor twice; write each once",
         operation);
  }
  if (!destination.job.shares.empty() && !coded.format.is_writable()) {
    fail(
        "{}: the destination's scales are {}, which would round them; quantise into float32 scales",
        operation, name(coded.format.scale_dtype));
  }
}

}  // namespace

QuantizedBatch::QuantizedBatch(std::span<const Request> requests) : requests_(requests) {
  Hasher hasher;
  std::map<const DTensor*, std::size_t> destinations;
  const auto add = [&](const End& end, bool written) {
    std::vector<std::size_t>& numbers = numbers_.emplace_back();
    for (std::size_t t = 0; t < end.tensors.size(); ++t) {
      std::span<const DTensor> planes = end.tensors.subspan(t, 1);
      std::size_t number = tensors_.size();
      if (!end.quantized.empty()) {
        planes = end.quantized[t].planes();
        hasher.add(end.quantized[t].format().hash());
        if (written) number = destinations.try_emplace(planes.data(), number).first->second;
      }
      if (number == tensors_.size()) tensors_.insert(tensors_.end(), planes.begin(), planes.end());
      numbers.push_back(number);
      hasher.add(number);
    }
    written_.resize(tensors_.size(), written);
  };
  for (const Request& request : requests) {
    add(request.source, false);
    add(request.out, true);
  }
  label_ = hasher.value();
}

std::uint64_t QuantizedBatch::local_label() const {
  Hasher hasher;
  for (const DTensor& tensor : tensors_) hasher.add(tensor.form()->hash);
  return hasher.add(label_).value();
}

Orders read_orders(std::string_view operation, const QuantizedBatch& batch,
                   std::span<const quantize::Operand> operands,
                   const std::function<std::size_t(std::size_t)>& blank_beside) {
  Orders orders;
  std::map<std::size_t, Destination> destinations;
  const std::size_t count = batch.requests().size();
  for (std::size_t r = 0; r < count; ++r) {
    const Request& request = batch.requests()[r];
    if (!request.has_quantized()) continue;
    for_tensor(r, count, [&] { check_ends(operation, request); });
    const bool from_codes = !request.source.quantized.empty();
    std::map<std::size_t, quantize::Job> readings;
    for (Passage& passage : passages_between(mosaic_of(request.source), mosaic_of(request.out))) {
      const std::size_t to = batch.outs(r)[passage.to];
      const std::size_t from =
          passage.fill && from_codes ? blank_beside(to) : batch.sources(r)[passage.from];
      const bool reads_codes = from_codes && !passage.fill;
      if (!request.out.quantized.empty()) {
        const Coded coded = coded_of(request.out.quantized[passage.to], to);
        Destination& all =
            destinations.try_emplace(to, Destination{{coded, true, {}, r}}).first->second;
        all.regions.insert(all.regions.end(), passage.regions.begin(), passage.regions.end());
        if (reads_codes) {
          all.coded.push_back(
              {coded_of(request.source.quantized[passage.from], from), std::move(passage.regions)});
        } else {
          all.job.shares.push_back({from, passage.fill, std::move(passage.regions)});
        }
      } else if (reads_codes) {
        const Coded coded = coded_of(request.source.quantized[passage.from], from);
        readings.try_emplace(from, quantize::Job{coded, false, {}, r})
            .first->second.shares.push_back({to, {}, std::move(passage.regions)});
      } else {
        orders.copies.push_back({from, to, passage.fill, std::move(passage.regions)});
      }
    }
    for (auto& [from, job] : readings) orders.jobs.push_back(std::move(job));
  }
  for (auto& entry : destinations) {
    Destination& all = entry.second;
    for_tensor(all.job.request, count, [&] {
      check_destination(operation, all);
      if (all.coded.empty()) return;
      std::ranges::move(plan_recoding(operation, operands, all.coded, all.job.coded),
                        std::back_inserter(orders.copies));
    });
    if (!all.job.shares.empty()) orders.jobs.push_back(std::move(all.job));
  }
  return orders;
}

}  // namespace shardmesh

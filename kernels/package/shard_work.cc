#include "shardmesh/kernels/package/shard_work.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/kernels/package/nvrtc.h"
#include "shardmesh/layout/partition.h"

namespace shardmesh::kernels {
namespace {

Scope scope_at(const Manifest& manifest, const Invocation& invocation, const Choice& choice,
               const Dims& extents, std::int64_t position) {
  Scope scope = invocation.scope;
  for (std::size_t d = 0; d < manifest.rule.dimensions().size(); ++d) {
    const std::size_t slot = Manifest::slot_of_dimension(d);
    scope.slots[slot] = extents[d];
    const Dimension& dimension = invocation.signature.dimensions[d];
    if (!dimension.sharding.contiguous || choice.splits[d].axes.empty()) continue;
    const Partition partition(choice.mesh, choice.splits[d], dimension.extent);
    const std::int64_t piece = partition.piece_of(position);
    const std::vector<Range> held = partition.ranges(piece);
    scope.slots[slot + 2] = (held.empty() ? partition.range(0, piece) : held[0]).start;
  }
  for (std::size_t t = 0; t < scope.shapes.size(); ++t) {
    const Signature::Operand& operand = invocation.operand(t);
    for (std::size_t d = 0; d < operand.size(); ++d) scope.shapes[t][d] = extents[operand[d]];
  }
  return scope;
}

/// Builds the calls of a package's variants for one device.
class CallBuilder {
 public:
  CallBuilder(const PackageContent& package, const Invocation& invocation, Scope& scope,
              Runtime& runtime)
      : package_(package), invocation_(invocation), scope_(scope), runtime_(runtime) {}

  KernelCall build(std::size_t index) {
    const Manifest::Variant& variant = package_.manifest.variants[index];
    for (const auto& constant : variant.constants)
      scope_.slots[constant.slot] = constant.value(scope_);
    const auto count = [&](const Expression& expression, std::int64_t most) {
      return static_cast<std::uint32_t>(expression.count(scope_, most));
    };
    KernelCall call{{variant.is_ptx ? package_.ptx.at(index) : compiled(variant),
                     count(variant.num_warps, 32), count(variant.num_ctas, 16),
                     count(variant.shared_bytes, INT32_MAX), variant.global_scratch_size,
                     variant.global_scratch_align,
                     variant.is_ptx || variant.global_scratch_size.has_value()}};
    for (std::size_t d = 0; d < variant.grid.size(); ++d) {
      call.grid.at(d) = count(variant.grid[d], d == 0 ? INT32_MAX : UINT16_MAX);
    }
    const std::int64_t workspace = variant.workspace_bytes.count(scope_, limits::kTensorBytes);
    workspace_bytes = std::max(workspace_bytes, workspace);
    for (const Manifest::Argument& argument : variant.arguments) {
      call.parameters.push_back(parameter(argument, workspace));
    }
    return call;
  }

  std::int64_t workspace_bytes = 0;

 private:
  Parameter parameter(const Manifest::Argument& argument, std::int64_t workspace) const {
    const auto array = [](std::int64_t cleared) {
      return ArrayParameter{static_cast<std::uint64_t>(cleared), 16};
    };
    switch (argument.kind) {
      case Manifest::Argument::kTensor:
        return array(0);
      case Manifest::Argument::kZeroed:
        return array(num_elements(scope_.shapes[argument.index]) *
                     size_of(invocation_.tensors[argument.index].dtype));
      case Manifest::Argument::kWorkspace:
        return array(workspace);
      case Manifest::Argument::kScalar:
        return invocation_.scalars[argument.index];
      default:
        return Manifest::Scalar{.name = argument.value.text(), .type = argument.type}
            .convert(package_.manifest.op, Number(argument.value(scope_)))
            .first;
    }
  }

  Code compiled(const Manifest::Variant& variant) const {
    const Manifest& manifest = package_.manifest;
    std::string preamble = "#include <shardmesh.cuh>\n";
    const auto out = std::back_inserter(preamble);
    for (std::size_t t = 0; t < manifest.types.size(); ++t) {
      if (manifest.types[t].name.empty()) continue;
      const DType dtype = invocation_.types[t];
      fmt::format_to(out, "using {} = {}{};\n", manifest.types[t].name,
                     dtype == DType::kBool ? "" : "shardmesh::", name(dtype));
    }
    for (const Manifest::Constant& constant : variant.constants) {
      fmt::format_to(out, "#define {} ({})\n", constant.name, scope_.slots[constant.slot]);
    }
    preamble += "#line 1\n";
    const auto capability = static_cast<std::uint32_t>(scope_.slots[Manifest::kArchSlot]);
    const std::string key = fmt::format("{}{} {}\n{}{}", package_.sources_digest, capability,
                                        variant.file, preamble, variant.entry);
    return runtime_.compiled.get(key, [&] {
      std::map<std::string, std::string> headers = package_.sources;
      const std::string source = preamble + headers.extract(variant.file).mapped();
      ++runtime_.compilations;
      return Code({.entry = variant.entry,
                   .compute_capability = capability,
                   .cubin = compile_cuda(variant.file, source, headers, capability)});
    });
  }

  const PackageContent& package_;
  const Invocation& invocation_;
  Scope& scope_;
  Runtime& runtime_;
};

[[noreturn]] void refuse_shard(const Manifest& manifest, const Scope& scope) {
  std::vector<std::string> shapes;
  shapes.reserve(manifest.tensors.size());
  for (std::size_t t = 0; t < manifest.tensors.size(); ++t) {
    shapes.push_back(manifest.tensors[t].name + ' ' + to_string(scope.shapes[t]));
  }
  std::vector<std::string_view> conditions;
  conditions.reserve(manifest.variants.size());
  for (const Manifest::Variant& variant : manifest.variants)
    conditions.push_back(variant.when.text());
  fail("{}: no variant takes a shard of {}; one of these must hold: {}", manifest.op,
       fmt::join(shapes, ", "), fmt::join(conditions, "; "));
}

}  // namespace

ShardWork ShardWork::plan(const PackageContent& package, const Invocation& invocation,
                          const Choice& choice, std::int64_t position, const GpuFacts& gpu,
                          Runtime& runtime) {
  const Manifest& manifest = package.manifest;
  const Dims extents = choice.local_extents(invocation.signature, position);
  Scope scope = scope_at(manifest, invocation, choice, extents, position);
  scope.slots[Manifest::kArchSlot] = gpu.compute_capability;
  scope.slots[Manifest::kMultiprocessorsSlot] = gpu.multiprocessors;

  ShardWork work;
  std::vector<std::size_t> written;
  for (std::size_t t = manifest.num_inputs(); t < manifest.tensors.size(); ++t) {
    if (num_elements(scope.shapes[t]) > 0) written.push_back(t);
  }
  if (written.empty()) return work;
  for (std::size_t d = 0; d < extents.size(); ++d) {
    const Sharding& sharding = invocation.signature.dimensions[d].sharding;
    if (extents[d] != 0 || sharding.kind != Sharding::kReduced) continue;
    for (const std::size_t t : written) work.identities.emplace_back(t, sharding.reduction);
    return work;
  }

  CallBuilder builder(package, invocation, scope, runtime);
  AutotunedCall candidates{manifest.op};
  for (std::size_t v = 0; v < manifest.variants.size(); ++v) {
    if (manifest.variants[v].when(scope) == 0) continue;
    candidates.configs.push_back({builder.build(v), manifest.variants[v].entry});
    work.buffers = manifest.variants[v].buffers();
    if (!manifest.autotune) break;
  }
  if (candidates.configs.empty()) refuse_shard(manifest, scope);
  work.workspace_bytes = builder.workspace_bytes;
  if (candidates.configs.size() == 1) {
    work.call = std::move(candidates.configs[0].call);
  } else {
    work.call = std::move(candidates);
  }
  return work;
}

}  // namespace shardmesh::kernels

#include "shardmesh/kernels/call_proto.h"

#include <google/protobuf/stubs/logging.h>
#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/kernels/call.pb.h"
#include "shardmesh/proto/fields.h"

namespace shardmesh::kernels {
namespace {

struct WriteParameter {
  wire::Parameter& out;

  void operator()(const ArrayParameter& array) const {
    out.mutable_array()->set_bytes_to_zero(array.bytes_to_zero);
    out.mutable_array()->set_ptr_divisibility(array.ptr_divisibility);
  }
  void operator()(const TmaParameter& tma) const {
    wire::Tma& map = *out.mutable_tensor_map()->mutable_nvidia();
    map.set_elem_type(tma.elem_type);
    map.set_swizzle(tma.swizzle);
    map.mutable_shape()->Add(tma.shape.begin(), tma.shape.end());
    map.mutable_strides()->Add(tma.strides.begin(), tma.strides.end());
    map.mutable_block_shape()->Add(tma.block_shape.begin(), tma.block_shape.end());
    map.set_oob_fill(tma.oob_fill);
  }
  void operator()(bool value) const { out.set_i1(value); }
  void operator()(std::int32_t value) const { out.set_i32(value); }
  void operator()(std::uint32_t value) const { out.set_u32(value); }
  void operator()(std::int64_t value) const { out.set_i64(value); }
  void operator()(std::uint64_t value) const { out.set_u64(value); }
  void operator()(float value) const { out.set_f32(value); }
  void operator()(double value) const { out.set_f64(value); }
};

/// Protobuf would write other bytes, and then refuse to read them.
std::string text(std::string_view value, std::string_view what) {
  if (!is_utf8(value)) fail("to_proto: {} is not UTF-8; give text", what);
  return std::string(value);
}

void write(const Kernel& kernel, wire::Kernel& out) {
  const Code& code = kernel.code;
  out.set_entry(text(code->entry, "the kernel's name"));
  out.set_num_warps(kernel.num_warps);
  out.set_shared_mem_bytes(kernel.shared_mem_bytes);
  out.set_ptx(text(code->ptx, "the PTX"));
  out.set_ttir(text(code->ttir, "the TTIR"));
  out.set_compute_capability(code->compute_capability);
  out.set_num_ctas(kernel.num_ctas);
  if (!code->cubin.empty()) {
    out.mutable_cubin()->set_image(code->cubin);
    out.mutable_cubin()->set_entry(code->entry);
    out.mutable_cubin()->set_shared_mem_bytes(kernel.shared_mem_bytes);
  }
  if (kernel.global_scratch_size) out.set_global_scratch_size(*kernel.global_scratch_size);
  if (kernel.global_scratch_align) out.set_global_scratch_align(*kernel.global_scratch_align);
}

void write(const KernelCall& call, wire::Call& out) {
  write(call.kernel, *out.mutable_kernel());
  out.set_grid_x(call.grid[0]);
  out.set_grid_y(call.grid[1]);
  out.set_grid_z(call.grid[2]);
  for (const Parameter& parameter : call.parameters) {
    std::visit(WriteParameter{*out.add_parameters()}, parameter);
  }
}

void write(const AutotunedCall& call, wire::Autotuned& out) {
  out.set_name(text(call.name, "the autotuned call's name"));
  for (const AutotunedCall::Config& config : call.configs) {
    wire::Config& entry = *out.add_configs();
    write(config.call, *entry.mutable_call());
    entry.set_description(text(config.description, "a description"));
  }
  for (const AutotunedCall::Alias& alias : call.aliases) {
    wire::Alias& entry = *out.add_aliases();
    entry.set_input(alias.input);
    entry.set_output(alias.output);
    entry.set_size(alias.bytes);
  }
}

Parameter read(const wire::Parameter& in) {
  if (in.has_array()) {
    return ArrayParameter{in.array().bytes_to_zero(), in.array().ptr_divisibility()};
  }
  if (in.has_i1()) return in.i1();
  if (in.has_i32()) return in.i32();
  if (in.has_u32()) return in.u32();
  if (in.has_i64()) return in.i64();
  if (in.has_u64()) return in.u64();
  if (in.has_f32()) return in.f32();
  if (in.has_f64()) return in.f64();
  if (!in.tensor_map().has_nvidia()) {
    fail("from_proto: a parameter is of an unknown kind; build the call for an NVIDIA GPU");
  }
  const wire::Tma& map = in.tensor_map().nvidia();
  return TmaParameter{map.elem_type(),
                      map.swizzle(),
                      {map.shape().begin(), map.shape().end()},
                      {map.strides().begin(), map.strides().end()},
                      {map.block_shape().begin(), map.block_shape().end()},
                      map.oob_fill()};
}

KernelCall read(const wire::Call& in) {
  const wire::Kernel& k = in.kernel();
  Kernel kernel{Code({k.entry(), k.ptx(), k.ttir(), k.compute_capability(), k.cubin().image()}),
                k.num_warps(), k.has_num_ctas() ? k.num_ctas() : 1, k.shared_mem_bytes()};
  if (k.has_global_scratch_size()) kernel.global_scratch_size = k.global_scratch_size();
  if (k.has_global_scratch_align()) kernel.global_scratch_align = k.global_scratch_align();
  KernelCall call{std::move(kernel), {in.grid_x(), in.grid_y(), in.grid_z()}};
  for (const wire::Parameter& parameter : in.parameters()) {
    call.parameters.push_back(read(parameter));
  }
  return call;
}

AutotunedCall read(const wire::Autotuned& in) {
  AutotunedCall call{in.name()};
  for (const wire::Config& config : in.configs()) {
    call.configs.push_back({read(config.call()), config.description()});
  }
  for (const wire::Alias& alias : in.aliases()) {
    call.aliases.push_back({alias.input(), alias.output(), alias.size()});
  }
  return call;
}

/// Two bytes on the wire can stand for a message of a hundred in memory, so the fields of the
/// messages that hold lists of others are counted before any is built.
class FieldCounter {
 public:
  enum Message : std::uint8_t { kAnyCall, kAutotuned, kConfig, kCall };

  void count(std::string_view bytes, Message message) {
    constexpr std::int64_t kMostFields = std::int64_t{1} << 19;
    for_each_field(bytes, [&](int number, std::string_view field) {
      if (++fields_ > kMostFields) {
        fail("the serialized call has more than {} fields; check its source", kMostFields);
      }
      if (const std::optional<Message> inner = inside(message, number)) count(field, *inner);
    });
  }

 private:
  static std::optional<Message> inside(Message outer, int field) {
    if (outer == kAnyCall && field == wire::AnyCall::kCallFieldNumber) return kCall;
    if (outer == kAnyCall && field == wire::AnyCall::kAutotunedFieldNumber) return kAutotuned;
    if (outer == kAutotuned && field == wire::Autotuned::kConfigsFieldNumber) return kConfig;
    if (outer == kConfig && field == wire::Config::kCallFieldNumber) return kCall;
    return std::nullopt;
  }

  std::int64_t fields_ = 0;
};

wire::AnyCall parse(std::string_view bytes) {
  if (std::ssize(bytes) > kMostCallBytes) {
    fail("the serialized call is larger than the limit of {}", format_bytes(kMostCallBytes));
  }
  FieldCounter().count(bytes, FieldCounter::kAnyCall);
  const google::protobuf::LogSilencer silencer;
  wire::AnyCall message;
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    fail("Failed to parse serialized data. These {} bytes are not a kernel call from to_proto",
         bytes.size());
  }
  return message;
}

std::string inflate_opaque(std::string_view opaque) {
  constexpr std::size_t kFirstBytes = std::size_t{1} << 16;
  constexpr auto kLimit = static_cast<std::size_t>(kMostCallBytes);
  z_stream stream{};
  stream.next_in = reinterpret_cast<const Bytef*>(opaque.data());
  stream.avail_in = static_cast<uInt>(std::min(opaque.size(), 2 * kLimit));
  int status = inflateInit(&stream);
  const std::unique_ptr<z_stream, int (*)(z_stream*)> closer(&stream, inflateEnd);
  std::string bytes;
  while (status == Z_OK && stream.total_out <= kLimit) {
    const std::size_t done = stream.total_out;
    bytes.resize(std::clamp(2 * done, kFirstBytes, kLimit + 1));
    stream.next_out = reinterpret_cast<Bytef*>(bytes.data() + done);
    stream.avail_out = static_cast<uInt>(bytes.size() - done);
    status = inflate(&stream, Z_NO_FLUSH);
  }
  if (stream.total_out > kLimit) {
    fail("Failed to uncompress opaque data. It inflates past the limit of {}; check its source",
         format_bytes(kMostCallBytes));
  }
  if (status != Z_STREAM_END) {
    fail("Failed to uncompress opaque data. Pass the whole of zlib.compress(call.to_proto(...))");
  }
  bytes.resize(stream.total_out);
  return bytes;
}

}  // namespace

std::string to_proto(const AnyCall& call, std::string_view name, std::string_view metadata) {
  wire::AnyCall message;
  if (const auto* plain = std::get_if<KernelCall>(&call)) {
    write(*plain, *message.mutable_call());
  } else {
    write(std::get<AutotunedCall>(call), *message.mutable_autotuned());
  }
  message.set_metadata(std::string(metadata));
  message.set_name(text(name, "the name"));
  if (message.ByteSizeLong() > kMostCallBytes) {
    fail("to_proto: the call is larger than the limit of {}; give it fewer candidates",
         format_bytes(kMostCallBytes));
  }
  return message.SerializeAsString();
}

std::string to_opaque(const AnyCall& call, std::string_view name, std::string_view metadata) {
  const std::string bytes = to_proto(call, name, metadata);
  uLongf size = compressBound(bytes.size());
  std::string opaque(size, '\0');
  if (compress(reinterpret_cast<Bytef*>(opaque.data()), &size,
               reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()) != Z_OK) {
    fail<OutOfMemory>("to_opaque: zlib ran out of memory");
  }
  opaque.resize(size);
  return opaque;
}

NamedCall from_proto(std::string_view bytes) {
  const wire::AnyCall message = parse(bytes);
  if (message.has_call()) return {read(message.call()), message.name(), message.metadata()};
  if (!message.has_autotuned())
    fail("from_proto: the message holds no call; pass to_proto's bytes");
  return {read(message.autotuned()), message.name(), message.metadata()};
}

NamedCall from_opaque(std::string_view opaque) { return from_proto(inflate_opaque(opaque)); }

std::string get_serialized_metadata(std::string_view opaque) {
  return parse(inflate_opaque(opaque)).metadata();
}

}  // namespace shardmesh::kernels

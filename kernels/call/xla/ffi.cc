#include <xla/ffi/api/ffi.h>

#include "shardmesh/core/error.h"
#include "shardmesh/kernels/call/xla/opaque.h"
#include "shardmesh/kernels/xla.h"

namespace shardmesh::kernels {
namespace {

namespace ffi = xla::ffi;

template <class T>
T value_of(ffi::ErrorOr<T> value, const char* need) {
  if (!value.has_value()) throw InvalidArgument(std::string("a kernel call needs ") + need);
  return *value;
}

template <ffi::ExecutionStage kStage>
ffi::Error handle(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  try {
    std::vector<BufferRef> buffers;
    const auto add = [&](const ffi::AnyBuffer& buffer) {
      buffers.push_back({buffer.untyped_data(), buffer.size_bytes()});
    };
    for (std::size_t i = 0; i < operands.size(); ++i) {
      add(value_of(operands.get<ffi::AnyBuffer>(i), "arrays as operands"));
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      add(*value_of(results.get<ffi::AnyBuffer>(i), "arrays as results"));
    }
    const std::shared_ptr<Runtime> runtime = Runtime::shared();
    const std::shared_ptr<const AnyCall> call = call_in(
        *runtime, value_of(attributes.get<std::string_view>("opaque"), "the attribute 'opaque'"));
    const Site site{&cuda_driver(Stream{stream}), buffers, {stream}};
    if constexpr (kStage == ffi::ExecutionStage::kInitialize) {
      // The operands are not computed yet, and a result's memory may still hold a live value.
      runtime->warm_up(*call, site);
    } else {
      runtime->run(runtime->prepare(*call, site));
    }
    return ffi::Error::Success();
  } catch (const InvalidArgument& error) {
    return {ffi::ErrorCode::kInvalidArgument, error.what()};
  } catch (const OutOfMemory& error) {
    return {ffi::ErrorCode::kResourceExhausted, error.what()};
  } catch (const std::exception& error) {
    return {ffi::ErrorCode::kInternal, error.what()};
  }
}

template <ffi::ExecutionStage kStage>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  static const auto* const bound = ffi::Ffi::Bind<kStage>()
                                       .template Ctx<ffi::PlatformStream<void*>>()
                                       .RemainingArgs()
                                       .RemainingRets()
                                       .Attrs()
                                       .To(handle<kStage>, {ffi::Traits::kCmdBufferCompatible})
                                       .release();
  return bound->Call(frame);
}

}  // namespace

XlaHandlers xla_handlers() {
  return {reinterpret_cast<void*>(handler<ffi::ExecutionStage::kInitialize>),
          reinterpret_cast<void*>(handler<ffi::ExecutionStage::kExecute>)};
}

}  // namespace shardmesh::kernels

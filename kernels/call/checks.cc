#include "shardmesh/kernels/call/checks.h"

#include <elf.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh::kernels {
namespace {

__extension__ using Wide = unsigned __int128;

/// By CUtensorMapDataType: the bits that an element takes in global memory.
constexpr std::array<std::uint64_t, 16> kTmaBits = {8,  16, 32, 32, 64, 64, 16, 32,
                                                    64, 16, 32, 32, 32, 4,  4,  6};
constexpr std::uint32_t kFirstTmaFloat = 6;
constexpr std::uint32_t kFirstTmaPacked = 13;
constexpr std::uint32_t kFirstTmaPadded = 14;  // Packed, and spread out in shared memory.

/// In bytes, of a descriptor's buffer and its outer strides.
std::uint64_t tma_alignment(const TmaParameter& tma) {
  return tma.elem_type >= kFirstTmaPadded ? 32 : 16;
}

template <class... Args>
[[noreturn]] void refuse(const KernelCall& call, fmt::format_string<Args...> format,
                         Args&&... args) {
  fail("launch of {}: {}", quote(call.kernel.code->entry),
       fmt::format(format, std::forward<Args>(args)...));
}

void check_geometry(const KernelCall& call) {
  const Kernel& kernel = call.kernel;
  if (kernel.num_warps < 1 || kernel.num_warps > 32) {
    refuse(call, "num_warps is {}; use 1 to 32", kernel.num_warps);
  }
  if (kernel.num_ctas < 1 || kernel.num_ctas > 16) {
    refuse(call, "num_ctas is {}; use 1 to 16", kernel.num_ctas);
  }
  if (std::uint64_t{call.grid[0]} * kernel.num_ctas > INT32_MAX || call.grid[1] > UINT16_MAX ||
      call.grid[2] > UINT16_MAX) {
    refuse(call, "the grid ({}) is past CUDA's limit of (2^31 - 1, 65535, 65535) blocks",
           fmt::join(call.grid, ", "));
  }
  if (const auto align = kernel.global_scratch_align.value_or(0);
      align != 0 && !std::has_single_bit(align)) {
    refuse(call, "global_scratch_align is {}; use a power of two", align);
  }
  scratch_bytes(call);
}

/// The first rule of the hardware that a descriptor breaks, if any.
const char* tma_fault(const TmaParameter& tma) {
  const std::size_t rank = tma.shape.size();
  if (rank < 1 || rank > TiledView::kMostDims) return "the rank must be 1 to 5";
  if (tma.strides.size() != rank || tma.block_shape.size() != rank) {
    return "the three lists must be equally long";
  }
  if (tma.elem_type >= kTmaBits.size()) return "elem_type must be 0 to 15";
  if (tma.swizzle > 3) return "swizzle must be 0 to 3";
  if (tma.oob_fill > 1) return "oob_fill must be 0 or 1";
  const bool packed = tma.elem_type >= kFirstTmaPacked;
  if (tma.oob_fill == 1 && (tma.elem_type < kFirstTmaFloat || packed)) {
    return "only floats can be filled with NaN";
  }
  if (tma.strides.back() != 1) return "the innermost stride must be 1";
  if (packed && tma.shape.back() % 2 != 0) return "packed values need an even innermost extent";
  if (tma.elem_type >= kFirstTmaPadded) {
    if (tma.shape.back() % 128 != 0 || tma.block_shape.back() != 128) {
      return "padded values need an innermost block extent of 128, which divides the shape's";
    }
    if (tma.swizzle == 1 || tma.swizzle == 2) return "padded values need a swizzle of 0 or 3";
  }
  const std::uint64_t bits = kTmaBits[tma.elem_type];
  for (std::size_t d = 0; d < rank; ++d) {
    if (tma.shape[d] < 1 || tma.shape[d] > std::uint64_t{1} << 32) {
      return "each extent must be 1 to 2^32";
    }
    if (tma.block_shape[d] < 1 || tma.block_shape[d] > 256) {
      return "each block extent must be 1 to 256";
    }
    const Wide stride_bits = Wide{tma.strides[d]} * bits;
    if (d + 1 < rank &&
        (stride_bits % Wide{8 * tma_alignment(tma)} != 0 || stride_bits >> 43U != 0)) {
      return "each outer stride must be a multiple of 16 bytes (32 if padded), below 2^40";
    }
  }
  const std::uint64_t row_bits = tma.block_shape.back() * bits;
  if (row_bits % 128 != 0) return "a row of the block must be a multiple of 16 bytes";
  if (tma.swizzle != 0 && row_bits > 128U << tma.swizzle) {
    return "a row of the block must be no wider than the swizzle";
  }
  return nullptr;
}

void check_tma(const KernelCall& call, std::size_t index, const BufferRef& buffer) {
  const auto& tma = std::get<TmaParameter>(call.parameters[index]);
  const auto refuse_tma = [&](std::string_view fault) {
    refuse(call, "parameter {} is a TMA descriptor of shape ({}), strides ({}) and block ({}): {}",
           index, fmt::join(tma.shape, ", "), fmt::join(tma.strides, ", "),
           fmt::join(tma.block_shape, ", "), fault);
  };
  if (const char* fault = tma_fault(tma)) refuse_tma(fault);
  if (reinterpret_cast<std::uintptr_t>(buffer.data) % tma_alignment(tma) != 0) {
    refuse_tma(fmt::format("its buffer at {} must be aligned to {} bytes", buffer.data,
                           tma_alignment(tma)));
  }
  Wide elements = 1;
  for (std::size_t d = 0; d < tma.shape.size(); ++d) {
    elements += Wide{tma.shape[d] - 1} * tma.strides[d];
  }
  if (const Wide bytes = (elements * kTmaBits[tma.elem_type] + 7) / 8; bytes > buffer.bytes) {
    refuse_tma(fmt::format("it spans {} bytes, but its buffer has {}", bytes, buffer.bytes));
  }
}

void check_array(const KernelCall& call, std::size_t index, const BufferRef& buffer) {
  const auto& array = std::get<ArrayParameter>(call.parameters[index]);
  if (array.ptr_divisibility != 0 &&
      reinterpret_cast<std::uintptr_t>(buffer.data) % array.ptr_divisibility != 0) {
    refuse(call, "parameter {} ({}) is not divisible by {}; pass aligned memory", index,
           buffer.data, array.ptr_divisibility);
  }
  if (array.bytes_to_zero > buffer.bytes) {
    refuse(call, "parameter {} clears {} bytes, but its buffer has {}; lower bytes_to_zero", index,
           array.bytes_to_zero, buffer.bytes);
  }
}

std::size_t size_in_entry(const Parameter& parameter) {
  if (std::holds_alternative<ArrayParameter>(parameter)) return sizeof(void*);
  if (std::holds_alternative<TmaParameter>(parameter)) return sizeof(TensorMap);
  return std::visit([](const auto& value) { return sizeof(value); }, parameter);
}

void check_signature(const KernelCall& call, const std::vector<std::size_t>& declared) {
  const std::size_t given = call.parameters.size();
  bool same =
      declared.size() >= given && declared.size() <= given + (call.kernel.takes_scratch ? 2 : 0);
  for (std::size_t i = 0; same && i < declared.size(); ++i) {
    same = declared[i] == (i < given ? size_in_entry(call.parameters[i]) : sizeof(void*));
  }
  if (same) return;
  std::vector<std::size_t> sizes(given);
  std::transform(call.parameters.begin(), call.parameters.end(), sizes.begin(), size_in_entry);
  refuse(call,
         "the entry takes parameters of ({}) bytes, but the call gives ({}){}; make them match",
         fmt::join(declared, ", "), fmt::join(sizes, ", "),
         call.kernel.takes_scratch ? " and then up to two scratch pointers" : "");
}

}  // namespace

void check_call(const KernelCall& call, std::span<const BufferRef> buffers) {
  check_geometry(call);
  std::size_t next = 0;
  for (std::size_t i = 0; i < call.parameters.size(); ++i) {
    if (!takes_buffer(call.parameters[i])) continue;
    if (next == buffers.size()) {
      refuse(call, "it takes {} buffers, but {} are given; pass operands, then results",
             std::count_if(call.parameters.begin(), call.parameters.end(), takes_buffer),
             buffers.size());
    }
    const BufferRef& buffer = buffers[next++];
    if (std::holds_alternative<ArrayParameter>(call.parameters[i])) {
      check_array(call, i, buffer);
    } else if (!call.has_empty_grid()) {
      check_tma(call, i, buffer);
    }
  }
}

void check_call(const AutotunedCall& call, std::span<const BufferRef> buffers) {
  for (const AutotunedCall::Config& config : call.configs) check_call(config.call, buffers);
  for (const AutotunedCall::Alias& alias : call.aliases) {
    if (alias.input >= buffers.size()) {
      fail("launch of {}: an alias names buffer {}, but {} are given; check its index",
           quote(call.name), alias.input, buffers.size());
    }
    const auto most = std::min<std::uint64_t>(buffers[alias.input].bytes, limits::kTensorBytes);
    if (alias.bytes > most) {
      fail("launch of {}: an alias covers {} bytes of buffer {}, which has {}; lower its size",
           quote(call.name), alias.bytes, alias.input, most);
    }
  }
}

void check_gpu(const KernelCall& call, const GpuFacts& gpu) {
  if (gpu.compute_capability >= 90) return;
  const auto is_tma = [](const Parameter& p) { return std::holds_alternative<TmaParameter>(p); };
  if (call.kernel.num_ctas > 1 ||
      std::any_of(call.parameters.begin(), call.parameters.end(), is_tma)) {
    refuse(call, "clusters and TMA need compute capability 90, and {} has {}; compile without them",
           gpu.name, gpu.compute_capability);
  }
}

bool fits(const KernelCall& call, const Function& function, const GpuFacts& gpu) {
  return call.kernel.shared_mem_bytes + function.static_shared_bytes <= gpu.max_shared_bytes &&
         std::int64_t{32} * call.kernel.num_warps <= function.max_threads;
}

void check_function(const KernelCall& call, const Function& function, const GpuFacts& gpu) {
  if (!fits(call, function, gpu)) {
    refuse(call,
           "a block needs {} bytes of shared memory and {} threads, but {} allows this entry {} "
           "and {}; use smaller blocks",
           call.kernel.shared_mem_bytes + function.static_shared_bytes, 32 * call.kernel.num_warps,
           gpu.name, gpu.max_shared_bytes, function.max_threads);
  }
  if (function.parameter_bytes) check_signature(call, *function.parameter_bytes);
}

void check_cubin(const Code& code) {
  const std::string& image = code->cubin;
  const auto inside = [&](std::uint64_t offset, std::uint64_t bytes) {
    return offset <= image.size() && bytes <= image.size() - offset;
  };
  Elf64_Ehdr header{};
  std::memcpy(&header, image.data(), std::min(sizeof(header), image.size()));
  bool whole = image.starts_with(ELFMAG) && inside(0, sizeof(header)) &&
               inside(header.e_phoff, std::uint64_t{header.e_phnum} * header.e_phentsize) &&
               inside(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  for (std::size_t s = 0; whole && s < header.e_shnum; ++s) {
    Elf64_Shdr section{};
    std::memcpy(&section, image.data() + header.e_shoff + s * sizeof(section), sizeof(section));
    // NVIDIA's own section types include some that take no room in the file.
    whole = section.sh_type == SHT_NOBITS || section.sh_type >= SHT_LOPROC ||
            inside(section.sh_offset, section.sh_size);
  }
  if (!whole) {
    fail("launch of {}: its cubin is cut short or is not one; compile it again",
         quote(code->entry));
  }
}

std::uint64_t scratch_bytes(const KernelCall& call) {
  const std::uint32_t each = call.kernel.global_scratch_size.value_or(0);
  if (each == 0) return 0;
  const Wide bytes = Wide{call.grid[0]} * call.grid[1] * call.grid[2] * call.kernel.num_ctas * each;
  if (bytes > limits::kTensorBytes) {
    refuse(call, "global scratch of {} bytes for each block overflows; use a smaller grid", each);
  }
  return static_cast<std::uint64_t>(bytes);
}

TiledView tiled_view(const TmaParameter& tma, void* base) {
  const std::size_t rank = tma.shape.size();
  TiledView view{base, tma.elem_type, tma.swizzle, tma.oob_fill, static_cast<std::uint32_t>(rank)};
  std::reverse_copy(tma.shape.begin(), tma.shape.end(), view.extents.begin());
  std::reverse_copy(tma.block_shape.begin(), tma.block_shape.end(), view.box.begin());
  for (std::size_t d = 0; d + 1 < rank; ++d) {
    view.byte_strides[d] = tma.strides[rank - 2 - d] * kTmaBits[tma.elem_type] / 8;
  }
  return view;
}

}  // namespace shardmesh::kernels

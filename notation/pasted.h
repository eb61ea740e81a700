#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "shardmesh/core/dtype.h"
#include "shardmesh/core/shape.h"

/// Values as people paste and type them. Each reader gives the clean result or throws
/// InvalidArgument; the offset of a ParseError is one into `unwrap(pasted)`.
namespace shardmesh {

/// A file's bytes as UTF-8: drops a byte-order mark, and decodes UTF-16.
std::string decode_text(std::string_view bytes);

/// Decodes, then removes what surrounds a value in a log, a chat or a program: spaces, quotes, code
/// fences, leading comments, a trailing comma, and calls such as `Layout.from_string(...)`.
std::string unwrap(std::string_view pasted);

/// "8,4", "8x4", "8 4", "(8, 4)", "[8, 4]", "torch.Size([8, 4])"; "()" is a scalar's.
/// `what` starts each message.
Dims read_shape(std::string_view pasted, std::string_view what = "Shape");

/// "bfloat16", "bf16", "BF16", "torch.bfloat16", "dtype('float32')", "<dtype: 'float32'>".
DType read_dtype(std::string_view pasted);

/// "4096", "256MiB", "1.5 GB". KiB counts in 1024s and kB in 1000s; a bare "M" is refused.
std::int64_t read_bytes(std::string_view pasted, std::string_view what = "Size");

/// Bytes per second, from "50GB/s", "50GB" or, in bits, "400Gb/s" and "400Gbps".
std::int64_t read_speed(std::string_view pasted, std::string_view what = "Speed");

}  // namespace shardmesh

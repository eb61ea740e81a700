#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardmesh {

/// `text` in quotes for a message: cut short if long, with control and invalid bytes escaped.
std::string quote(std::string_view text);

/// "512 B", "1.5 KiB", "256 MiB".
std::string format_bytes(std::int64_t bytes);

/// "a, b and c", cut short after the first few.
std::string list_some(const std::vector<std::string>& items);

bool is_utf8(std::string_view text);

/// A file's bytes as UTF-8, without their byte-order mark. Every reader of text calls it.
/// Throws InvalidArgument for damaged UTF-16.
std::string decode_text(std::string bytes);

/// A whole string of decimal digits, with an optional minus sign, that fits in 64 bits.
std::optional<std::int64_t> parse_integer(std::string_view text);

/// The candidate that `word` is most likely a misspelling of, if any is close.
std::optional<std::string> closest(std::string_view word, std::span<const std::string> candidates);

/// The index of `word` in `choices`. Throws InvalidArgument, listing them, if it is not there.
std::size_t choose(std::string_view what, std::string_view word,
                   std::span<const std::string_view> choices);

/// An environment variable's value; nothing if it is unset or empty.
std::optional<std::string> environment(const char* name);
/// Likewise, as an integer of 0 or more. Throws InvalidArgument if it is something else.
std::optional<int> environment_count(const char* name);

}  // namespace shardmesh

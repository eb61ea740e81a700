#pragma once

#include <string>
#include <string_view>

/// Undoes what happens to text on its way through files, logs and chats. The text may be very long,
/// so it is taken by value and, unless it is UTF-16, changed where it lies.
namespace shardmesh {

inline constexpr std::size_t kNowhere = std::string_view::npos;

constexpr bool is_space(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }

std::string_view trim(std::string_view text);

/// Decodes, then removes what surrounds a value in a log, a chat or a program: spaces, quotes, code
/// fences, leading comments, a trailing comma, and calls such as `Layout.from_string(...)`.
std::string unwrap(std::string pasted);

/// Of the comment that starts `rest`: "#" or "//" to the end of the line, or "/* */". Else 0.
std::size_t comment_length(std::string_view rest);

/// JSON with a space in the place of each comma that ends a list or an object.
std::string without_trailing_commas(std::string json);

}  // namespace shardmesh

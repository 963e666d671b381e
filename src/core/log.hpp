#pragma once

#include "core/error.hpp"

namespace spmul::logging {

void configure(LogLevel level, spmul_log_callback callback, void* user_data);
bool is_enabled(LogLevel level) noexcept;
void send(LogLevel level, const char* message);

template <class... Parts>
void write(LogLevel level, const Parts&... parts) {
  if (is_enabled(level)) send(level, concat(parts...).c_str());
}

}  // namespace spmul::logging

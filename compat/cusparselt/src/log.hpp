// The log that CUSPARSELT_LOG_LEVEL, CUSPARSELT_LOG_MASK and CUSPARSELT_LOG_FILE control.
#pragma once

#include <string_view>

namespace spmul::dropin {

/// The values are the bits of CUSPARSELT_LOG_MASK.
enum class Topic { error = 1, trace = 2, info = 8, api = 16 };

bool is_logged(Topic topic) noexcept;

/// Does nothing unless the topic is logged.
void log(Topic topic, const char* function, std::string_view message) noexcept;

}  // namespace spmul::dropin

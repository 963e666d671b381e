#include "core/log.hpp"

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string_view>

namespace spmul::logging {
namespace {

constexpr std::array level_names{"off", "error", "warning", "info"};

LogLevel level_from_environment() noexcept {
  const char* value = std::getenv("SPMUL_LOG");
  if (value == nullptr || *value == '\0') return LogLevel::off;
  for (int level = 0; level < std::ssize(level_names); ++level) {
    const bool is_its_number = value[0] == '0' + level && value[1] == '\0';
    if (is_its_number || std::string_view(value) == level_names[level]) return static_cast<LogLevel>(level);
  }
  std::fprintf(stderr, "[spmul warning] SPMUL_LOG is '%s'; expected off, error, warning or info\n", value);
  return LogLevel::warning;
}

struct Sink {
  spmul_log_callback callback = nullptr;
  void* user_data = nullptr;
};

std::atomic<LogLevel> most_verbose{level_from_environment()};
std::mutex sink_mutex;
Sink sink;

}  // namespace

void configure(LogLevel level, spmul_log_callback callback, void* user_data) {
  const std::scoped_lock lock(sink_mutex);
  sink = {callback, user_data};
  most_verbose = level;
}

bool is_enabled(LogLevel level) noexcept { return level <= most_verbose.load(std::memory_order_relaxed); }

void send(LogLevel level, const char* message) {
  std::unique_lock lock(sink_mutex);
  const Sink current = sink;
  lock.unlock();  // The callback may call spmul, or wait for a lock that another caller holds.
  if (current.callback != nullptr) {
    current.callback(static_cast<spmul_log_level>(level), message, current.user_data);
  } else {
    std::fprintf(stderr, "[spmul %s] %s\n", level_names.at(static_cast<int>(level)), message);
  }
}

}  // namespace spmul::logging

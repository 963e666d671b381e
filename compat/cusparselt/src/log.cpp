#include "log.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>

namespace spmul::dropin {
namespace {

struct Settings {
  long mask;
  std::FILE* file;
};

/// The first %i in the name stands for the process's id.
std::FILE* open_file(const char* name) {
  std::array<char, PATH_MAX> path{};
  if (const char* mark = std::strstr(name, "%i")) {
    std::snprintf(path.data(), path.size(), "%.*s%d%s", static_cast<int>(mark - name), name, getpid(), mark + 2);
    name = path.data();
  }
  std::FILE* file = std::fopen(name, "ae");
  if (file == nullptr) std::perror(name);
  return file == nullptr ? stderr : file;
}

Settings read_settings() {
  const char* level = std::getenv("CUSPARSELT_LOG_LEVEL");
  const char* mask = std::getenv("CUSPARSELT_LOG_MASK");
  const char* name = std::getenv("CUSPARSELT_LOG_FILE");
  // NVIDIA's library, too, reports a bad argument without being asked.
  if (level == nullptr && mask == nullptr) return {static_cast<long>(Topic::error), stderr};
  const long topics =
      mask != nullptr ? std::strtol(mask, nullptr, 10) : (1 << std::clamp(std::strtol(level, nullptr, 10), 0L, 5L)) - 1;
  return {topics, name == nullptr || topics == 0 ? stdout : open_file(name)};
}

const Settings& settings() {
  static const Settings instance = read_settings();
  return instance;
}

const char* name_of(Topic topic) {
  switch (topic) {
    case Topic::error: return "Error";
    case Topic::trace: return "Trace";
    case Topic::info: return "Info";
    case Topic::api: return "Api";
  }
  return "";
}

}  // namespace

bool is_logged(Topic topic) noexcept { return (settings().mask & static_cast<long>(topic)) != 0; }

void log(Topic topic, const char* function, std::string_view message) noexcept {
  if (!is_logged(topic)) return;
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> time{};
  std::strftime(time.data(), time.size(), "%F %T", localtime_r(&now, &local));
  std::fprintf(settings().file, "[%s][spmul][%d][%s][%s] %.*s\n", time.data(), gettid(), name_of(topic), function,
               static_cast<int>(message.size()), message.data());
  std::fflush(settings().file);
}

}  // namespace spmul::dropin

#include "cpu/fork.hpp"

#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace spmul::cpu {
namespace {

/// The thread that leads teams for a forked child's first thread, which is its only client.
class Deputy {
 public:
  bool run(TeamLeader lead, void* argument) {
    if (!is_running_ && !start()) return false;
    lead_ = lead;
    argument_ = argument;
    sem_post(&asked_);
    wait(done_);
    return true;
  }

  /// Another fork leaves the thread behind.
  void forget() { is_running_ = false; }

 private:
  static void wait(sem_t& semaphore) {
    while (sem_wait(&semaphore) != 0 && errno == EINTR) {
    }
  }

  static void* serve(void* erased) {
    auto& self = *static_cast<Deputy*>(erased);
    for (;;) {
      wait(self.asked_);
      self.lead_(self.argument_);
      sem_post(&self.done_);
    }
  }

  bool start() {
    sem_init(&asked_, 0, 0);
    sem_init(&done_, 0, 0);
    pthread_t thread{};
    is_running_ = pthread_create(&thread, nullptr, serve, this) == 0;
    if (is_running_) pthread_detach(thread);
    return is_running_;
  }

  bool is_running_ = false;
  sem_t asked_{}, done_{};
  TeamLeader lead_ = nullptr;
  void* argument_ = nullptr;
};

/// Asks Linux whether this process has run no exec since its fork, which may have come before this library was loaded.
bool was_forked_before_loading() {
  std::array<char, 512> text{};
  std::FILE* file = std::fopen("/proc/self/stat", "re");
  if (file == nullptr) return false;
  const bool is_read = std::fread(text.data(), 1, text.size() - 1, file) > 0;
  std::fclose(file);
  // The flags are the seventh field after the name, which is in brackets and may hold anything.
  const char* field = is_read ? std::strrchr(text.data(), ')') : nullptr;
  for (int i = 0; i < 7 && field != nullptr; ++i) field = std::strchr(field + 1, ' ');
  constexpr unsigned long forked_without_exec = 0x40;  // PF_FORKNOEXEC
  return field != nullptr && (std::strtoul(field, nullptr, 10) & forked_without_exec) != 0;
}

Deputy deputy;
bool first_thread_has_dead_pool = false;
thread_local bool forks_with_pool = false;

bool has_dead_pool() { return first_thread_has_dead_pool && syscall(SYS_gettid) == getpid(); }

[[gnu::constructor]] void watch_forks() {
  first_thread_has_dead_pool = was_forked_before_loading();
  // Ending a dead pool would wait for its workers, and OpenMP refuses to end one inside a parallel region.
  const auto before = [] { forks_with_pool = has_dead_pool() || omp_pause_resource_all(omp_pause_soft) != 0; };
  const auto in_child = [] {
    first_thread_has_dead_pool = forks_with_pool;
    deputy.forget();
  };
  pthread_atfork(before, nullptr, in_child);
}

}  // namespace

bool run_with_live_pool(TeamLeader lead, void* argument) {
  if (has_dead_pool()) return deputy.run(lead, argument);
  lead(argument);
  return true;
}

}  // namespace spmul::cpu
#endif

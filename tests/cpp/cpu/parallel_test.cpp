#include "cpu/parallel.hpp"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cfenv>
#include <stdexcept>
#include <thread>
#include <vector>

#include "cpu/team_account.hpp"
#include "cpu/threads.hpp"

namespace spmul::test {
namespace {

/// Runs a task on each thread: none returns until all have started.
template <class Body>
void on_every_thread(const Body& body) {
  const int threads = cpu::thread_count();
  std::atomic<int> started = 0;
  cpu::parallel_for(threads, [&](std::int64_t, int) {
    ++started;
    while (started < threads) std::this_thread::yield();
    body();
  });
}

/// Whether a forked child that runs `body` returns true from it, rather than hanging.
template <class Body>
bool succeeds_in_child(const Body& body) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    _exit(body() ? 0 : 1);
  }
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

bool uses_every_thread() {
  std::atomic<int> count = 0;
  on_every_thread([&] { ++count; });
  return count == cpu::thread_count();
}

TEST(ParallelFor, RunsEachTaskOnce) {
  const Threads threads(3);
  for (const int tasks : {0, 1, 2, 1000}) {
    std::vector<int> runs(tasks);
    cpu::parallel_for(tasks, [&](std::int64_t task, int thread) { runs[task] += thread < 3 ? 1 : 100; });
    EXPECT_EQ(runs, std::vector<int>(tasks, 1));
  }
}

TEST(ParallelFor, RethrowsAFailure) {
  const Threads threads(3);
  const auto fail_once = [](std::int64_t task, int) {
    if (task == 7) throw std::range_error("task 7");
  };
  EXPECT_THROW(cpu::parallel_for(100, fail_once), std::range_error);
}

TEST(ParallelFor, IsSerialInsideAnother) {
  const Threads threads(2);
  std::atomic<int> inner = 0;
  cpu::parallel_for(2, [&](std::int64_t, int) { inner += cpu::thread_count(); });
  EXPECT_EQ(inner, 2);
}

TEST(ParallelFor, GivesEveryThreadTheCallersRounding) {
  const Threads threads(3);
  ASSERT_TRUE(uses_every_thread());  // New threads would inherit it anyway.
  std::atomic<int> upward = 0;
  std::fesetround(FE_UPWARD);
  on_every_thread([&] { upward += std::fegetround() == FE_UPWARD ? 1 : 0; });
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(upward, cpu::thread_count());
}

TEST(Fork, ChildAndGrandchildKeepTheirThreads) {
  const Threads threads(3);
  ASSERT_TRUE(uses_every_thread());
  EXPECT_TRUE(succeeds_in_child([] { return uses_every_thread() && succeeds_in_child(uses_every_thread); }));
  EXPECT_TRUE(uses_every_thread());
}

#ifdef _OPENMP
bool another_librarys_team_has_three() {
  std::atomic<int> team = 0;
#pragma omp parallel
  ++team;
  return team == 3;
}

TEST(Fork, ChildSurvivesAnotherLibrarysPool) {
  const Threads threads(3);
  ASSERT_TRUE(another_librarys_team_has_three());
  EXPECT_TRUE(succeeds_in_child(uses_every_thread));
}

TEST(Fork, AnotherLibraryInTheChildSurvivesOurPool) {
  const Threads threads(3);
  ASSERT_TRUE(uses_every_thread());
  EXPECT_TRUE(succeeds_in_child(another_librarys_team_has_three));
}
#endif

TEST(TeamAccount, RestsTheTeamOnlyWhenItsLossesPassItsSavings) {
  using std::chrono::microseconds, std::chrono::milliseconds;
  cpu::TeamAccount account;
  cpu::TeamAccount::Clock::time_point now(milliseconds(1));
  const auto rests_after = [&](microseconds taken) {
    account.record(now, now + taken, microseconds(200));
    return account.is_resting(now += taken);
  };
  EXPECT_FALSE(rests_after(microseconds(400)));
  for (int job = 0; job < 100; ++job) EXPECT_FALSE(rests_after(microseconds(100)));
  EXPECT_FALSE(rests_after(milliseconds(6)));
  EXPECT_TRUE(rests_after(milliseconds(6)));
  EXPECT_TRUE(account.is_resting(now + milliseconds(10)));
  EXPECT_FALSE(account.is_resting(now + milliseconds(200)));
}

TEST(TeamAccount, AShortJobRunsEachTaskOnceAfterAStall) {
  const Threads threads(2);
  for (const int stall : {40, 0}) {
    std::array<std::atomic<int>, 8> runs{};
    cpu::parallel_for_short(std::ssize(runs), [&](std::int64_t task, int) {
      if (task == 0) std::this_thread::sleep_for(std::chrono::milliseconds(stall));
      ++runs[task];
    });
    for (const auto& count : runs) EXPECT_EQ(count, 1);
  }
}

}  // namespace
}  // namespace spmul::test

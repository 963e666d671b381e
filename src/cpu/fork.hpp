// OpenMP after a fork.
//
// libgomp keeps a pool of workers for each thread that has led a team. A forked child inherits its one thread's pointer
// to that pool but none of the workers, so its next team waits for ever, whichever library starts it. So the forking
// thread's pool is ended just before each fork, and parent and child each start a new one when they need it.
//
// That cannot be done for a fork that came before this library was loaded. A thread made after the fork has no pool
// yet, so one then leads our teams in the forked thread's place.
#pragma once

namespace spmul::cpu {

using TeamLeader = void (*)(void* argument) noexcept;

/// Calls `lead` on a thread that can start an OpenMP team, which is normally the caller's, and waits for it. Returns
/// false, having called nothing, if that needs a new thread and the system has none to give.
bool run_with_live_pool(TeamLeader lead, void* argument);

}  // namespace spmul::cpu

// Giving up and taking the interpreter's lock.
#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include <exception>

namespace spmul::python {

/// Calls `function`, which may take the interpreter's lock, as any Python code may.
///
/// Once the interpreter is exiting, Python before 3.14 ends a daemon thread that asks for the lock, by unwinding its
/// stack. That would run our destructors without the lock, and abort the process. So the thread sleeps here until the
/// process ends, as it does in later versions.
template <class Function>
decltype(auto) in_python(const Function& function) {
  try {
    return function();
  } catch (...) {
    if (std::current_exception()) throw;  // The end of a thread is no C++ exception.
    for (;;) pause();
  }
}

/// Holds the interpreter's lock, in a callback from the library.
class Locked {
 public:
  Locked() : state_(in_python(PyGILState_Ensure)) {}
  ~Locked() { PyGILState_Release(state_); }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;

 private:
  PyGILState_STATE state_;
};

/// Lets other threads run Python while the library works.
class Unlocked {
 public:
  Unlocked();
  ~Unlocked() {
    in_python([this] { PyEval_RestoreThread(state_); });
  }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  PyThreadState* state_;
};

template <class Function>
auto unlocked(const Function& function) {
  const Unlocked released;
  return function();
}

/// An attribute of a module, which is imported if need be.
nanobind::object imported(const char* module, const char* name);

}  // namespace spmul::python

#include "interpreter.hpp"

namespace spmul::python {
namespace {

namespace nb = nanobind;

/// OpenMP keeps a thread count for each thread. PyTorch copies the one from torch.set_num_threads to a thread only when
/// it first needs it there, so we make it do that.
void follow_pytorchs_thread_count() {
  thread_local bool is_done = false;
  if (is_done) return;
  PyObject* torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (torch == nullptr || !nb::hasattr(torch, "get_num_threads")) return;
  is_done = true;
  // The main thread has the count already, and PyTorch would undo a call of omp_set_num_threads.
  in_python([&] {
    if (!imported("threading", "current_thread")().is(imported("threading", "main_thread")())) {
      nb::handle(torch).attr("get_num_threads")();
    }
  });
}

}  // namespace

Unlocked::Unlocked() {
  follow_pytorchs_thread_count();
  state_ = PyEval_SaveThread();
}

nb::object imported(const char* module, const char* name) {
  return in_python([&] { return nb::getattr(nb::module_::import_(module), name); });
}

}  // namespace spmul::python

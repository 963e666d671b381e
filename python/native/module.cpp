#include "module.hpp"

#include "errors.hpp"

NB_MODULE(_native, module) {
  using namespace spmul::python;
  // PyTorch's caches keep weights alive past the interpreter's end, which is no leak of ours.
  nb::set_leak_warnings(false);
  translate_errors();
  bind_machine(module);
  bind_weights(module);
  bind_products(module);
  bind_quantize(module);
  bind_training(module);
  bind_sparse(module);
  bind_sparse_products(module);
}

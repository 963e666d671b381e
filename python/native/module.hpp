// The parts of spmul._native, each in the source file of its name.
#pragma once

#include <nanobind/nanobind.h>

namespace spmul::python {

void bind_machine(nanobind::module_& module);
void bind_weights(nanobind::module_& module);
void bind_products(nanobind::module_& module);
void bind_quantize(nanobind::module_& module);
void bind_training(nanobind::module_& module);
void bind_sparse(nanobind::module_& module);
void bind_sparse_products(nanobind::module_& module);

}  // namespace spmul::python

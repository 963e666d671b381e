#pragma once

#include <gtest/gtest.h>
#include <pthread.h>

#include <functional>
#include <vector>

#include "cpu/structured/backend.hpp"

namespace spmul::test {

/// All of the present instruction set that can take the weight, whatever the token count.
inline std::vector<cpu::TileKernel> kernels_for(const PackedView& weight) {
  const cpu::Kernels& kernels = cpu::kernels_of(cpu::instruction_set());
  const cpu::OwnKernels own = visit_format(weight, [](const auto& format) { return cpu::own_kernels(format); });
  // The rest of this set is that of avx512.
  if (own.panels != nullptr && cpu::may_use_amx()) {
    if (own.in_amx) return {own.panels->in_amx, *own.in_amx};
    return {own.panels->in_amx};
  }
  std::vector<cpu::TileKernel> all{kernels.wide(weight.type)};
  if (own.panels != nullptr) all.push_back(own.panels->in_dots);
  if (own.in_dots) all.push_back(*own.in_dots);
  if (own.in_floats) {
    all.push_back(*own.in_floats);
  } else if (kernels.narrow != nullptr) {
    all.push_back(kernels.narrow(weight.type));
    if (const cpu::TileKernel* dot = cpu::dot_kernel(weight.type)) all.push_back(*dot);
  }
  return all;
}

/// Runs `body` on a thread with the stack that the manual asks for.
inline void on_the_smallest_stack(std::function<void()> body) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer widens every frame";
#endif
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 256 << 10);
  pthread_attr_setguardsize(&attributes, 1 << 20);
  const auto run = [](void* erased) -> void* {
    (*static_cast<std::function<void()>*>(erased))();
    return nullptr;
  };
  pthread_t thread{};
  ASSERT_EQ(pthread_create(&thread, &attributes, run, &body), 0);
  pthread_join(thread, nullptr);
  pthread_attr_destroy(&attributes);
}

}  // namespace spmul::test

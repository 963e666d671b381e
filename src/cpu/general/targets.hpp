// Compiles an ordinary function for an instruction set. Target::run<function> inlines all that `function` calls, so the
// wide instructions stay inside that one symbol.
#pragma once

#include "cpu/instruction_set.hpp"

namespace spmul::cpu {

struct PortableTarget {
  static constexpr int vector_bytes = 16;

  template <auto function, class... Arguments>
  [[gnu::flatten]] static void run(Arguments... arguments) {
    function(arguments...);
  }
};

#if SPMUL_X86
/// Only the instructions for bits, which every processor with AVX2 has.
SPMUL_BEGIN_TARGET("popcnt,bmi,bmi2")
struct BitsTarget {
  template <auto function, class... Arguments>
  [[gnu::flatten]] static void run(Arguments... arguments) {
    function(arguments...);
  }
};
SPMUL_END_TARGET

SPMUL_BEGIN_AVX2
struct Avx2Target {
  static constexpr int vector_bytes = 32;

  template <auto function, class... Arguments>
  [[gnu::flatten]] static void run(Arguments... arguments) {
    function(arguments...);
  }
};
SPMUL_END_TARGET

SPMUL_BEGIN_AVX512
struct Avx512Target {
  static constexpr int vector_bytes = 64;

  template <auto function, class... Arguments>
  [[gnu::flatten]] static void run(Arguments... arguments) {
    function(arguments...);
  }
};
SPMUL_END_TARGET
#else
using BitsTarget = PortableTarget;
using Avx2Target = PortableTarget;
using Avx512Target = PortableTarget;
#endif

/// Calls `function.template operator()<Target>()` with the widest that may run.
template <class Function>
auto visit_target(Function function) {
  switch (instruction_set()) {
    case InstructionSet::amx:
    case InstructionSet::avx512: return function.template operator()<Avx512Target>();
    case InstructionSet::avx2: return function.template operator()<Avx2Target>();
    default: return function.template operator()<PortableTarget>();
  }
}

}  // namespace spmul::cpu

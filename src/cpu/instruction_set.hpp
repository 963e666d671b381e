// Which vector instructions the kernels use, and how to compile code for them.
//
// No file is compiled with -mavx2 or the like: that would also widen every inline function and template that the file
// includes, and the linker could hand such a copy to the portable code. A kernel's file opens a region instead:
//
//   #include <algorithm>                 // every shared header comes first, and so keeps the baseline target
//   #if SPMUL_X86
//   SPMUL_BEGIN_AVX2
//   namespace spmul::cpu::avx2 { ... }   // a namespace of its own, so that no symbol exists in two widths
//   SPMUL_END_TARGET
//   #endif
//
// Call into a region only when instruction_set() allows it, and initialise nothing in it at load time.
#pragma once

#include <optional>

// clang-format off
#if defined(__x86_64__)
#define SPMUL_X86 1
#define SPMUL_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define SPMUL_BEGIN_TARGET(features) \
  SPMUL_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define SPMUL_END_TARGET SPMUL_PRAGMA(clang attribute pop)
#else
#define SPMUL_BEGIN_TARGET(features) SPMUL_PRAGMA(GCC push_options) SPMUL_PRAGMA(GCC target(features))
#define SPMUL_END_TARGET SPMUL_PRAGMA(GCC pop_options)
#endif
#define SPMUL_BEGIN_AVX2 SPMUL_BEGIN_TARGET("avx2,fma,f16c,bmi,bmi2")
#define SPMUL_BEGIN_AVX512 SPMUL_BEGIN_TARGET("avx2,fma,f16c,bmi,bmi2,avx512f,avx512bw,avx512dq,avx512vl")
#else
#define SPMUL_X86 0
#endif
// clang-format on

namespace spmul::cpu {

/// Each includes those before it.
enum class InstructionSet { portable, avx2, avx512, amx };

const char* name_of(InstructionSet set);

/// The widest set that this processor has.
InstructionSet widest_instruction_set();

/// What a value of SPMUL_CPU asks for. Throws if it names no set, or one wider than `widest`.
InstructionSet choose_instruction_set(const char* setting, InstructionSet widest);

/// The set whose kernels run: the widest, or the one that SPMUL_CPU named when this first succeeded.
InstructionSet instruction_set();

/// Whether instruction_set() is amx, and Linux lets the process use it. Its leave makes every signal stack need 8 KiB
/// more, so it is asked for here, when a product first wants it.
bool may_use_amx();

/// Overrides that choice while it lives, for tests. Throws if the processor lacks the set.
class ForcedInstructionSet {
 public:
  explicit ForcedInstructionSet(InstructionSet set);
  ~ForcedInstructionSet();
  ForcedInstructionSet(const ForcedInstructionSet&) = delete;
  ForcedInstructionSet& operator=(const ForcedInstructionSet&) = delete;

 private:
  std::optional<InstructionSet> previous_;
};

}  // namespace spmul::cpu

#include "cpu/instruction_set.hpp"

#include <cstdlib>
#include <string_view>

#include "core/error.hpp"

namespace spmul::cpu {
namespace {

std::optional<InstructionSet> forced;

}  // namespace

const char* name_of(InstructionSet set) {
  switch (set) {
    case InstructionSet::avx512: return "avx512";
    case InstructionSet::avx2: return "avx2";
    default: return "portable";
  }
}

InstructionSet widest_instruction_set() {
#if SPMUL_X86
  __builtin_cpu_init();
  // Every processor with these also has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi") &&
      __builtin_cpu_supports("bmi2")) {
    const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 ? InstructionSet::avx512 : InstructionSet::avx2;
  }
#endif
  return InstructionSet::portable;
}

InstructionSet choose_instruction_set(const char* setting, InstructionSet widest) {
  const std::string_view name = setting == nullptr ? "" : setting;
  if (name.empty() || name == "auto") return widest;
  for (const InstructionSet set : {InstructionSet::portable, InstructionSet::avx2, InstructionSet::avx512}) {
    if (name != name_of(set)) continue;
    require(set <= widest, "SPMUL_CPU is '", name, "', which this processor lacks; its widest is ", name_of(widest));
    return set;
  }
  fail(Status::argument, "SPMUL_CPU is '", name, "'; expected portable, avx2, avx512 or auto");
}

InstructionSet instruction_set() {
  if (forced) return *forced;
  static const InstructionSet chosen = choose_instruction_set(std::getenv("SPMUL_CPU"), widest_instruction_set());
  return chosen;
}

ForcedInstructionSet::ForcedInstructionSet(InstructionSet set) : previous_(forced) {
  forced = choose_instruction_set(name_of(set), widest_instruction_set());
}

ForcedInstructionSet::~ForcedInstructionSet() { forced = previous_; }

}  // namespace spmul::cpu

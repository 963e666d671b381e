#include "cpu/instruction_set.hpp"

#include <cstdlib>
#include <string_view>

#include "core/error.hpp"

#if SPMUL_X86
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace spmul::cpu {
namespace {

std::optional<InstructionSet> forced;

#if SPMUL_X86
/// Not every compiler can ask about AMX. These are its bits for bf16, the registers and int8.
bool has_amx() {
  constexpr unsigned wanted = 1U << 22 | 1U << 24 | 1U << 25;
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 && (edx & wanted) == wanted;
}
#endif

}  // namespace

const char* name_of(InstructionSet set) {
  switch (set) {
    case InstructionSet::amx: return "amx";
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
    if (has_avx512) return has_amx() ? InstructionSet::amx : InstructionSet::avx512;
    return InstructionSet::avx2;
  }
#endif
  return InstructionSet::portable;
}

InstructionSet choose_instruction_set(const char* setting, InstructionSet widest) {
  const std::string_view name = setting == nullptr ? "" : setting;
  if (name.empty() || name == "auto") return widest;
  using enum InstructionSet;
  for (const InstructionSet set : {portable, avx2, avx512, amx}) {
    if (name != name_of(set)) continue;
    require(set <= widest, "SPMUL_CPU is '", name, "', which this processor lacks; its widest is ", name_of(widest));
    return set;
  }
  fail(Status::argument, "SPMUL_CPU is '", name, "'; expected portable, avx2, avx512, amx or auto");
}

InstructionSet instruction_set() {
  if (forced) return *forced;
  static const InstructionSet chosen = choose_instruction_set(std::getenv("SPMUL_CPU"), widest_instruction_set());
  return chosen;
}

bool may_use_amx() {
#if SPMUL_X86
  if (instruction_set() != InstructionSet::amx) return false;
  constexpr int request_permission = 0x1023, tile_data = 18;  // ARCH_REQ_XCOMP_PERM, which Linux 5.16 brought.
  static const bool is_granted = syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  return is_granted;
#else
  return false;
#endif
}

ForcedInstructionSet::ForcedInstructionSet(InstructionSet set) : previous_(forced) {
  forced = choose_instruction_set(name_of(set), widest_instruction_set());
}

ForcedInstructionSet::~ForcedInstructionSet() { forced = previous_; }

}  // namespace spmul::cpu

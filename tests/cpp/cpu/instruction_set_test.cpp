#include "cpu/instruction_set.hpp"

#include <gtest/gtest.h>

#include "core/error.hpp"

namespace spmul::cpu {
namespace {

std::string refusal(const char* setting, InstructionSet widest) {
  try {
    return name_of(choose_instruction_set(setting, widest));
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(InstructionSet, IsTheWidestUnlessNamed) {
  for (const char* setting : {static_cast<const char*>(nullptr), "", "auto", "avx2"}) {
    EXPECT_EQ(choose_instruction_set(setting, InstructionSet::avx2), InstructionSet::avx2);
  }
  EXPECT_EQ(choose_instruction_set("portable", InstructionSet::avx512), InstructionSet::portable);
}

TEST(InstructionSet, RefusesWhatItCannotRun) {
  EXPECT_EQ(refusal("sse9", InstructionSet::avx2), "SPMUL_CPU is 'sse9'; expected portable, avx2, avx512, amx or auto");
  EXPECT_EQ(refusal("avx512", InstructionSet::avx2),
            "SPMUL_CPU is 'avx512', which this processor lacks; its widest is avx2");
}

TEST(InstructionSet, IsForcedOnlyForAWhile) {
  const InstructionSet before = instruction_set();
  {
    const ForcedInstructionSet forced(InstructionSet::portable);
    EXPECT_EQ(instruction_set(), InstructionSet::portable);
  }
  EXPECT_EQ(instruction_set(), before);
}

}  // namespace
}  // namespace spmul::cpu

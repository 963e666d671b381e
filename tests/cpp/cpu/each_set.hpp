#pragma once

#include <gtest/gtest.h>

#include <optional>

#include "cpu/instruction_set.hpp"

namespace spmul::test {

/// Runs a test with each instruction set forced, and reports those that the processor lacks as skipped.
class EachSet : public ::testing::TestWithParam<cpu::InstructionSet> {
 public:
  static auto all() {
    using enum cpu::InstructionSet;
    return ::testing::Values(portable, avx2, avx512, amx);
  }
  static std::string name(const ::testing::TestParamInfo<ParamType>& info) { return cpu::name_of(info.param); }

 private:
  void SetUp() override {
    if (GetParam() > cpu::widest_instruction_set()) GTEST_SKIP() << "this processor lacks " << cpu::name_of(GetParam());
    forced_.emplace(GetParam());
  }

  std::optional<cpu::ForcedInstructionSet> forced_;
};

}  // namespace spmul::test

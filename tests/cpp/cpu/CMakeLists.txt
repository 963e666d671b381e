spmul_add_test(cpu_test instruction_set_test.cpp parallel_test.cpp
  structured/epilogue_test.cpp structured/levels_test.cpp structured/multiply_test.cpp
  structured/operands.cpp structured/weights_test.cpp)

# The emulated processor has nothing past SSE3, so a wider instruction that has leaked into shared code is fatal.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" AND NOT CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  find_program(SPMUL_QEMU qemu-x86_64)
  add_test(NAME Emulated.RunsWithoutAvx COMMAND ${SPMUL_QEMU} -cpu qemu64 $<TARGET_FILE:cpu_test>
    --gtest_filter=InstructionSet.*:CpuWeights.*:*.TakesAnyStrides/*:*.Activates*:*.Chooses*)
  if(NOT SPMUL_QEMU)
    set_tests_properties(Emulated.RunsWithoutAvx PROPERTIES DISABLED ON)
  endif()
endif()
spmul_add_test(cpu_general_test general/general_test.cpp)

foreach(program time_configs fit_rates)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE spmul_internals)
endforeach()

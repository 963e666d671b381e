// The functions of spmul's public API that the drop-in calls.
//
// libspmul is opened on first use and not linked. A preloaded library enters every child process, shells included,
// ahead of the program's own libraries; linking would force our C++ and OpenMP runtimes on all of them.
#pragma once

#include "spmul/structured.h"

namespace spmul::dropin {

struct Native {
  decltype(&spmul_last_error) last_error;
  decltype(&spmul_get_gpu_info) get_gpu_info;
  decltype(&spmul_packed_bytes) packed_bytes;
  decltype(&spmul_prune) prune;
  decltype(&spmul_check_async) check_async;
  decltype(&spmul_compress_async) compress_async;
  decltype(&spmul_linear) linear;
  decltype(&spmul_explain) explain;
  decltype(&spmul_list_plans) list_plans;
  decltype(&spmul_tune) tune;
  decltype(&spmul_check_plan) check_plan;
};

const Native& native();

/// Major * 10 + minor of the current GPU, or 0 if spmul can use none.
int compute_capability();

/// Turns a failure of spmul's into cuSPARSELt's nearest.
void check(spmul_status status);

}  // namespace spmul::dropin

spmul_add_cuda_part(cuda_structured
  SOURCES backend.cpp choice.cpp cost.cpp hardware.cpp hopper_job.cpp tune.cpp compress.cu fp32.cu mma.cu prune.cu quantize.cu verdict.cu)
spmul_add_cuda_part(cuda_hopper SOURCES narrow.cu wide.cu ARCHITECTURES 90a-real)

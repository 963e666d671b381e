spmul_add_cuda_part(cuda_structured SOURCES
  align_rows.cu backend.cpp quantize_rows.cu weights/check.cu weights/prune.cu weights/training.cu
  formats/quantized.cu formats/two_four.cu
  dispatch/choice.cpp dispatch/cost.cpp dispatch/hardware.cu dispatch/problem.cpp dispatch/tune.cpp
  sm80/families.cpp sm80/mma.cu sm90/families.cpp sm90/job.cpp)
spmul_add_cuda_part(cuda_sm90 SOURCES sm90/narrow.cu sm90/wide.cu ARCHITECTURES 90a-real)

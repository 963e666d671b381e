spmul_add_cuda_part(cuda_structured SOURCES
  backend.cpp prune.cu quantize_rows.cu verdict.cu
  dispatch/choice.cpp dispatch/cost.cpp dispatch/hardware.cpp dispatch/tune.cpp
  formats/quantized.cu formats/two_four.cu
  sm80/fp32.cu sm80/mma.cu
  sm90/job.cpp)
spmul_add_cuda_part(cuda_sm90 SOURCES sm90/narrow.cu sm90/wide.cu ARCHITECTURES 90a-real)

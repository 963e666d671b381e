/* spmul's C interface. It needs no CUDA header. */
#ifndef SPMUL_SPMUL_H
#define SPMUL_SPMUL_H

#include "spmul/base.h"
#include "spmul/general.h"
#include "spmul/quantize.h"
#include "spmul/structured.h"
#include "spmul/training.h"

#endif

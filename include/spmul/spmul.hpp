// spmul's C++20 interface: inline functions over the C ABI, so any compiler and standard library can link to it.
#pragma once

#include "spmul/base.hpp"
#include "spmul/general.hpp"
#include "spmul/quantize.hpp"
#include "spmul/structured.hpp"
#include "spmul/training.hpp"

"""Interfaces that existing programs were written for, on spmul: `spmm` and `cusparselt`."""

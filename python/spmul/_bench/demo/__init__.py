"""The work behind `spmul demo`."""

"""The benchmark behind `spmul bench`. `timing`, `suite` and `report` need neither PyTorch nor matplotlib."""

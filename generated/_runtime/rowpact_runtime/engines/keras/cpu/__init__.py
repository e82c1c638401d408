"""The packed network on a CPU, as loops that Numba compiles."""

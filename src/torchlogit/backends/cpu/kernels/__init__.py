"""The loops that numba compiles for the CPU.

Every kernel is serial and releases the GIL, and `thread_pool` gives each thread a range of rows.
Kernels check no bounds, so their callers pass only validated arrays. `jit` defines the decorators.
"""

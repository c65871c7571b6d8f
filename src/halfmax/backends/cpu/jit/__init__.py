"""Turns kernels into machine code. Imported only when the cache misses, since Numba is slow to import."""

"""Compiles, caches and loads kernels. Numba is slow to import, so only a cache miss imports it."""

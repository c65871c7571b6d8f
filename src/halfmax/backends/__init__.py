"""The kernels, and what it takes to run them: one package for CPUs and one for GPUs."""

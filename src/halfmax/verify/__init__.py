"""Tools that judge any kernel or result. They share no code with the fast kernels."""

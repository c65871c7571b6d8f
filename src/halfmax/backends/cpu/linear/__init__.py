"""`x @ weight.T + bias` on the CPU: the planner, and the kernel that it plans for."""

"""The Triton kernels. `spec` is always a `gpu.spec.Spec`, whose fields are known at compile time."""

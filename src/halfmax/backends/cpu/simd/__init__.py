"""The vector vocabulary: the only layer that writes LLVM IR or knows the hardware."""

"""CPU kernels. Each is a Python function that writes LLVM IR through the kernel builder."""

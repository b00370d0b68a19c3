"""The kernel builder, LLVM and the linker."""

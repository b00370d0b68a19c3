"""The kernel builder, which writes LLVM IR, and the calls that compile that IR."""

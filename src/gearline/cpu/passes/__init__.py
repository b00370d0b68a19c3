"""The passes that choose CPU kernels, and the types and layouts of their operands."""

"""Everything that asks the operating system: memory, CPUs, files and deadlines."""

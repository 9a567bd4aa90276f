"""Finds the function, file and line of each address in an ELF file or a perf map."""

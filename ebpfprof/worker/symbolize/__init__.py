"""What the addresses of one ELF file, or of the kernel, are called."""

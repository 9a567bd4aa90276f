"""One ELF file: its identity, unwind rows, symbols and lines. All input here is untrusted."""

"""Reads the headers, sections and tables of one ELF file. All input here is untrusted."""

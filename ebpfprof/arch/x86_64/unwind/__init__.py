"""Makes unwind rows from machine code, where CFI is missing or wrong."""

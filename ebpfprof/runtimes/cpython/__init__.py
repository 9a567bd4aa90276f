"""CPython."""

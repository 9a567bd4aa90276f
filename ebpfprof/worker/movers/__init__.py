"""Signs that a binary puts a copy of a program's code in the place of the original."""

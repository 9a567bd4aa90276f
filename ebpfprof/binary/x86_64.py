"""What reading a binary needs to know about x86-64."""

ELF_MACHINE = 62

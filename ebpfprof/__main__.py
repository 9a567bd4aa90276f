"""`python -m ebpfprof`."""

from ebpfprof.cli.main import main

main()

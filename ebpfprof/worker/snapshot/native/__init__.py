"""The readers of native heaps. Each module or package here defines `read_heaps`."""

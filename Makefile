.PHONY: bpf
bpf:
	.venv/bin/python scripts/compile.py

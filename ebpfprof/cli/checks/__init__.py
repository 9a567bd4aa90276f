"""What `ebpfprof doctor` tries besides the host's requirements.

Each module here has `CHECKS`, a sequence of `kernel.host.Check`, and is found by being here.
"""

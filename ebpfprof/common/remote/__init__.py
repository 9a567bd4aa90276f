"""Files on NFS, FUSE and the like, whose server may stop answering at any moment.

Any call on such a file can then block beyond the reach of SIGKILL, and that includes the close at
a process's exit. So the profiler's own processes never open one. They read a local copy, which
processes that nobody waits for make.
"""

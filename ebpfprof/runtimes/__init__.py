"""One package for each language runtime. `ebpfprof.common.runtimes` describes and finds them."""

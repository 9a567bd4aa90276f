"""Language runtimes. A module or package here names its class `RUNTIME`: see `runtime.py`."""

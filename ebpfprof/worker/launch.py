"""The script that `python -I` runs to become the worker: launch.py SETTINGS [LIBRARY_FOLDER...]"""

import importlib.util
import os
import sys


def load_file(name: str, path: str) -> None:
    """Import one module or package without putting its folder on the search path."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


if __name__ == "__main__":
    sys.path += [folder for folder in sys.argv[2:] if folder not in sys.path]
    # The very copy of ebpfprof that the root process runs, however that one was found.
    load_file("ebpfprof", os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py"))
    import msgspec

    from ebpfprof.worker.job import Settings
    from ebpfprof.worker.main import main

    main(msgspec.json.decode(sys.argv[1], type=Settings))

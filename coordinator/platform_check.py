"""Refuses, on import, where the rest could only fail obscurely."""

import importlib.util
import os
import sys

if sys.platform == "win32":
    raise ImportError(
        "closure-coordinator needs fork and POSIX signals, so it does not run on Windows. "
        "Use Linux, macOS or WSL."
    )

_ours = os.path.join(os.path.dirname(os.path.dirname(__file__)), "workers", "__init__.py")
_spec = importlib.util.find_spec("workers")
if _spec is not None and os.path.realpath(_spec.origin or "") != os.path.realpath(_ours):
    raise ImportError(
        f"{_spec.origin or 'a folder named workers'} hides the `workers` package that is part of "
        "closure-coordinator. Rename it, or move it into a package of your own."
    )

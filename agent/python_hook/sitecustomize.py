"""Loads ddprun's hook into a Python worker, then the sitecustomize that this one shadows.

Any interpreter that a worker starts will read this file, so it keeps to Python 2's syntax.
"""

import os
import sys

_directory = os.path.dirname(os.path.abspath(__file__))

try:
    if sys.hexversion >= 0x03090000:
        import _ddprun_hook

        _ddprun_hook.install()
except Exception:  # The worker must run whatever happens to the hook.
    pass

# The worker and its children see the environment as it would be without the hook.
os.environ.pop("DDPRUN_CRASH_FILE", None)
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _directory]
_rest = [
    entry
    for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if os.path.abspath(entry) != _directory
]
if _rest:
    os.environ["PYTHONPATH"] = os.pathsep.join(_rest)
else:
    os.environ.pop("PYTHONPATH", None)

# The import system looks this name up again afterwards, and takes whichever module it finds.
_this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this_module)

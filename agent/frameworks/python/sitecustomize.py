"""Loads ddprun's hook into a Python worker, then the sitecustomize that this one shadows.

Any interpreter that a worker starts will read this file, so it keeps to Python 2's syntax.
"""

import os
import sys

_directory = os.path.dirname(os.path.abspath(__file__))
_preload = os.environ.get("DDPRUN_PRELOAD")


def _install():
    # type: () -> None
    try:
        if sys.hexversion >= 0x03090000:
            import _ddprun_hook

            _ddprun_hook.install()
    except Exception:  # The worker must run whatever happens to the hook.
        pass

    # The worker and its children see the environment as it would be without the hook.
    os.environ.pop("DDPRUN_CRASH_FILE", None)
    os.environ.pop("DDPRUN_PRELOAD", None)
    os.environ.pop("DDPRUN_POST_MORTEM", None)
    os.environ.pop("DDPRUN_SAVES_TRAINERS", None)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _directory]
    entries = os.environ["PYTHONPATH"].split(os.pathsep) if "PYTHONPATH" in os.environ else []
    rest = [entry for entry in entries if os.path.abspath(entry) != _directory]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    else:
        os.environ.pop("PYTHONPATH", None)


def _use_preloading(setting):
    # type: (str) -> None
    """A standby returns as a worker, or not at all: Python would go on to run the program."""
    if _is_standby:
        try:
            from _ddprun_hook import standby

            standby.wait(setting, _install)
        except BaseException:
            os._exit(1)
    elif "_ddprun_hook" in sys.modules:
        from _ddprun_hook import imports

        imports.record_for_standbys(setting)


_is_standby = "DDPRUN_AGENT_SOCKET" not in os.environ
# A standby has no agent yet, so for it this only tidies up.
_install()

# The import system looks this name up again afterwards, and takes whichever module it finds.
_this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this_module)
    if _preload is not None:
        _use_preloading(_preload)

"""Run a script as `python` would, and stop it when standard input closes: that is, when its parent exits or asks it to.

python -P launcher.py (-m MODULE | FILE) FLAGS...
"""

import os
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

SECONDS_TO_SAVE = 120


def stop_when_let_go(tether: int) -> None:
    os.read(tether, 1)
    signal.raise_signal(signal.SIGTERM)
    time.sleep(SECONDS_TO_SAVE)
    os._exit(1)


if __name__ == "__main__":
    # On Windows, a blocking read on standard input itself stalls the loading of NumPy's libraries.
    tether = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=stop_when_let_go, args=[tether], daemon=True).start()
    sys.orig_argv = ["python", *sys.argv[1:]]  # the run records this as its command
    is_module = sys.argv[1] == "-m"
    sys.argv = sys.argv[1 + is_module :]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(sys.argv[0]).resolve().parent))
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")

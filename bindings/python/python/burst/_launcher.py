"""Runs the `burst` command in an interpreter that has loaded nothing else.

The server sandboxes itself before it starts threads, and importing numpy would start some.
"""

import importlib
import os
import signal
import sys

ARGUMENTS = ["-S", os.path.abspath(__file__)]

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.path.insert(0, os.path.dirname(ARGUMENTS[1]))
    sys.exit(importlib.import_module("_native").main(sys.executable, ARGUMENTS, sys.argv[1:]))

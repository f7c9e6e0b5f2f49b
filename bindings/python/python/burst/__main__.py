"""The `burst` command."""

import os
import sys

from . import _launcher


def main() -> None:
    os.execv(sys.executable, [sys.executable, *_launcher.ARGUMENTS, *sys.argv[1:]])


if __name__ == "__main__":
    main()

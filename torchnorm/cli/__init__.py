"""The `torchnorm` command.

The package is imported before any of the command's own code runs. So `torchnorm` imports this file
before torch, which lets Ctrl-C end the command without a traceback while torch is being imported.
"""

import os
import signal
import sys
import threading

__all__ = ["main"]


def _is_command() -> bool:
    program = os.path.splitext(os.path.basename(sys.argv[0] if sys.argv else ""))[0]
    # Under `python -m`, argv[0] is "-m" until the module is found.
    module = sys.orig_argv[-len(sys.argv)] if program == "-m" else ""
    return "torchnorm" in (program, module.removeprefix("-m"))


_is_quiet = (
    _is_command()
    and threading.current_thread() is threading.main_thread()
    and signal.getsignal(signal.SIGINT) is signal.default_int_handler
)
if _is_quiet:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def main(argv: list[str] | None = None) -> None:
    from torchnorm.cli import commands

    if _is_quiet:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    commands.run(argv)

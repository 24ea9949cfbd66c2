"""The table of commands, and how one is run."""

import os
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Callable

import tyro

import torchnorm
from torchnorm.cli import (
    diagnosing,
    exporting,
    importing,
    inspecting,
    policies,
    recording,
    remapping,
    runs,
)
from torchnorm.cli.help import plain_types
from torchnorm.cli.terminal import say
from torchnorm.training.algorithms import TRAINERS

COMMANDS: dict[str, Callable[..., None]] = {
    **{f"train {name}": runs.train_command(kind) for name, kind in TRAINERS.items()},
    "resume": runs.resume,
    "eval": policies.evaluate,
    "verify": policies.verify,
    "diagnose": diagnosing.diagnose,
    "inspect": inspecting.inspect,
    "record": recording.record,
    "export": exporting.export,
    "remap": remapping.remap,
    "import": importing.import_file,
}


def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    name = next((c for c in COMMANDS if argv[: len(c.split())] == c.split()), None)
    if argv == ["--version"]:
        print(torchnorm.__version__)
    elif name is not None:
        _run(name, argv[len(name.split()) :])
    elif argv in (["-h"], ["--help"], ["train", "-h"], ["train", "--help"]):
        print("usage: torchnorm COMMAND [--help]\n")
        for command, function in COMMANDS.items():
            print(f"  {command:<11} {str(function.__doc__).splitlines()[0]}")
    else:
        say(f"torchnorm: expected one of these commands: {', '.join(COMMANDS)}. See --help.")
        sys.exit(2)


def _run(name: str, argv: list[str]) -> None:
    kind = TRAINERS.get(name.removeprefix("train "))
    command = COMMANDS[name] if kind is None else runs.train_command(kind, argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            tyro.cli(
                command,
                args=_with_plain_integers(argv),
                prog=f"torchnorm {name}",
                config=(tyro.conf.OmitArgPrefixes,),
                registry=plain_types() if {"-h", "--help"} & set(argv) else None,
            )
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)
        except Exception as error:
            if os.environ.get("TORCHNORM_TRACEBACK"):
                raise
            say(f"torchnorm: error: {error}{_origin(error)}")
            sys.exit(1)


def _with_plain_integers(argv: list[str]) -> list[str]:
    """Lets a count be written as 1e6."""
    words = []
    for before, word in zip(["", *argv], argv, strict=False):
        flag, equals, value = word.rpartition("=")
        is_count = re.search(
            "timesteps|steps|every|envs|size|starts|stop.at|episodes", flag or before
        )
        if is_count and re.fullmatch(r"\d+(\.\d+)?e\+?\d\d?", value) and not float(value) % 1:
            word = f"{flag}{equals}{int(float(value))}"
        words.append(word)
    return words


def _origin(error: Exception) -> str:
    """Where to look, unless the error is one of our refusals."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    if frame.filename.startswith(os.path.dirname(torchnorm.__file__)) and isinstance(
        error, ValueError | TypeError | OSError | ImportError | RuntimeError
    ):
        return ""
    place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return f" ({type(error).__name__} at {place}; TORCHNORM_TRACEBACK=1 shows more)"

"""Writes the API reference's Markdown from the package, and says what a built reference lacks."""

import ast
import contextlib
import dataclasses
import html
import importlib
import inspect
import io
import itertools
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from torchnorm import cli
from torchnorm.agents.base import Agent
from torchnorm.cli.commands import COMMANDS
from torchnorm.training.algorithms import TRAINERS

MODULES = [
    "torchnorm",
    "torchnorm.wrappers",
    "torchnorm.wrappers.vector",
    "torchnorm.agents",
    "torchnorm.training",
    "torchnorm.adapters.sb3",
    "torchnorm.adapters.rsl_rl",
    "torchnorm.adapters.skrl",
    "torchnorm.importers",
]
RESULTS = {
    "torchnorm.evaluation.Evaluation": "The result of evaluate",
    "torchnorm.report.Report": "The report of verify",
    "torchnorm.report.Diagnosis": "The report of diagnose",
    "torchnorm.report.Finding": "A finding",
    "torchnorm.importers.statistics.Imported": "Imported statistics",
    "torchnorm.envs.source.Transition": "A step",
    "torchnorm.envs.source.Episode": "An episode",
}
CONFIGS = {kind.__name__: kind.ALGORITHM.CONFIG for kind in TRAINERS.values()}


class Entry(NamedTuple):
    """A class or function in the reference. `path` is also its anchor."""

    path: str
    heading: str
    value: Any


def entries_of(module_name: str) -> Iterator[Entry]:
    module = importlib.import_module(module_name)
    if module_name == "torchnorm.agents":  # it explains the arguments that all agents take
        yield Entry("torchnorm.agents.base.Agent", "Agent", Agent)
    for name in module.__all__:
        yield Entry(f"{module_name}.{name}", f"{module_name}.{name}", getattr(module, name))


def result_entries() -> Iterator[Entry]:
    for path, heading in RESULTS.items():
        module, _, name = path.rpartition(".")
        yield Entry(path, heading, getattr(importlib.import_module(module), name))


def all_entries() -> list[Entry]:
    return [*itertools.chain.from_iterable(map(entries_of, MODULES)), *result_entries()]


def _own_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base.__module__.startswith("torchnorm")]


def field_docstrings(cls: type) -> dict[str, str]:
    """The string below each annotated field. Python drops these, so they come from the source."""
    found = {}
    for base in reversed(_own_classes(cls)):
        body = ast.parse(inspect.getsource(base)).body[0].body
        for field, below in itertools.pairwise(body):
            if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr):
                found[field.target.id] = " ".join(below.value.value.split())
    return found


def members_of(value: Any) -> dict[str, str]:
    """The docstring of each public member, by name. Those of torch and gymnasium are left out."""
    if not inspect.isclass(value):
        return {}
    members: dict[str, str] = {}
    if fields := getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", None):
        docstrings = field_docstrings(value)
        members = {name: docstrings.get(name, "") for name in fields}
    for base in _own_classes(value):
        for name, member in vars(base).items():
            is_public = name == "__getitem__" or not (name.startswith("_") or name == "extra_repr")
            if is_public and (inspect.isfunction(member) or isinstance(member, property)):
                members.setdefault(name, member.__doc__ or "")
    return members


def _directive(entry: Entry, **options: Any) -> str:
    """Asks mkdocstrings for one entry. JSON is valid YAML."""
    options["members"] = list(members_of(entry.value))
    return f"::: {entry.path}\n    options: {json.dumps(options)}\n"


def module(name: str) -> str:
    return "\n".join(
        _directive(entry, heading=entry.heading, toc_label=entry.heading.removeprefix("torchnorm."))
        for entry in entries_of(name)
    )


def results() -> str:
    """Without their constructors and import paths, which are not public."""
    hidden = ("merge_init_into_class", "show_root_heading", "show_root_toc_entry", "show_labels")
    return "\n".join(
        f'## {entry.heading}\n\n<a id="{entry.path}"></a>\n\n'
        + _directive(entry, heading_level=3, **dict.fromkeys(hidden, False))
        for entry in result_entries()
    )


def hyperparameters() -> str:
    lines = []
    for algorithm, config in CONFIGS.items():
        lines += [f"\n## {algorithm}\n", "| Name | Default | Meaning |", "|---|---|---|"]
        docstrings = field_docstrings(config)
        for field in dataclasses.fields(config):
            name = f'<code id="{algorithm}.{field.name}">{field.name}</code>'
            lines.append(f"| {name} | `{field.default!r}` | {docstrings.get(field.name, '')} |")
    return "\n".join(lines)


def commands() -> str:
    return "\n".join(f"## torchnorm {name}\n\n```text\n{_help_of(name)}```\n" for name in COMMANDS)


def _help_of(command: str) -> str:
    with (
        mock.patch.dict(os.environ, COLUMNS="100"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.suppress(SystemExit),
    ):
        cli.main([*command.split(), "--help"])
    return printed.getvalue()


def flags_of(command: str) -> Iterator[str]:
    """From the command's signature, so that the check does not rely on `--help` itself."""
    for parameter in inspect.signature(COMMANDS[command]).parameters.values():
        if dataclasses.is_dataclass(parameter.annotation):
            names = [field.name for field in dataclasses.fields(parameter.annotation)]
        else:
            names = [] if parameter.kind is parameter.POSITIONAL_ONLY else [parameter.name]
        yield from (f"--{name.replace('_', '-')}" for name in names)


def missing_from(pages: str) -> list[str]:
    """The public names, hyperparameters and flags that the HTML in `pages` lacks."""
    wanted = []
    for entry in all_entries():
        wanted += [entry.path, *(f"{entry.path}.{name}" for name in members_of(entry.value))]
    for algorithm, config in CONFIGS.items():
        wanted += [f"{algorithm}.{field.name}" for field in dataclasses.fields(config)]
    anchors = set(re.findall(r'id="([^"]+)"', pages))
    missing = [name for name in wanted if name not in anchors]
    for command in COMMANDS:
        anchor = f"torchnorm-{command.replace(' ', '-')}"
        section = pages.partition(f'<h2 id="{anchor}"')[2].partition("</pre>")[0]
        shown = re.findall(r"--[\w-]+", html.unescape(section))
        missing += [f"torchnorm {command} {f}" for f in flags_of(command) if f not in shown]
    return missing

"""Programs keep working. A line leaves the pinned surface only with a step in CHANGELOG.md."""

import ast
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest

from torchnorm.cli import runs
from torchnorm.cli.commands import COMMANDS
from torchnorm.training.algorithms import TRAINERS

PINNED = Path(__file__).with_name("surface.txt")
PACKAGES = ["", ".agents", ".importers", ".training", ".wrappers", ".wrappers.vector"]
PACKAGES += [".adapters.rsl_rl", ".adapters.sb3", ".adapters.skrl"]


def signature(function):
    full = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values() if p.name != "self"]
    text = str(inspect.Signature(bare))
    return re.sub(r"<object object at \w+>", "...", text)


def own_members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("torchnorm")]
    names = {name for base in ours for name in vars(base) if name[0].islower()}
    return sorted(names)


def surface():
    for package in PACKAGES:
        module = importlib.import_module(f"torchnorm{package}")
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value) and issubclass(value, Exception):
                yield f"{path}({value.__base__.__name__})"
                continue
            yield path + signature(value.__init__ if inspect.isclass(value) else value)
            for member in own_members(value) if inspect.isclass(value) else []:
                attribute = getattr(value, member)
                yield f"{path}.{member}{signature(attribute) if callable(attribute) else ''}"
    for options in (*(kind.ALGORITHM.CONFIG for kind in TRAINERS.values()), runs.Run):
        yield from (
            f"{options.__name__}.{f.name}={f.default!r}" for f in dataclasses.fields(options)
        )
    yield from (f"torchnorm {name} {signature(function)}" for name, function in COMMANDS.items())


def split(line):
    """The name; what must stay exactly as it is; and the keyword-only parameters' defaults."""
    name, rest = re.match(r"([^(=]*)(.*)", line).groups()
    if not rest.startswith("("):
        return name, rest, {}
    arguments = ast.parse(f"def f{rest}: ...").body[0].args
    keywords = {
        argument.arg: default and ast.unparse(default)
        for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    }
    arguments.kwonlyargs, arguments.kw_defaults = [], []
    return name, f"({ast.unparse(arguments)})", keywords


def broken(pinned, present):
    """The pinned lines that `present` no longer honours. New keywords need a default."""
    now = {name: (fixed, keywords) for name, fixed, keywords in map(split, present)}

    def is_kept(name, fixed, keywords):
        fixed_now, keywords_now = now.get(name, (None, {}))
        added = [default for key, default in keywords_now.items() if key not in keywords]
        return fixed == fixed_now and keywords.items() <= keywords_now.items() and all(added)

    return [line for line in pinned if not is_kept(*split(line))]


def test_every_released_name_default_and_flag_is_kept():
    assert broken(PINNED.read_text().splitlines(), list(surface())) == []


@pytest.mark.parametrize(
    "pinned,present,is_break",
    [
        ("f(a, *, b=1)", "f(a, *, c=2, b=1)", False),
        ("f(a, **rest)", "f(a, *, c=None, **rest)", False),
        ("f(a)", "g(a)", True),
        ("f(a, b=1)", "f(a, b=2)", True),
        ("f(a, b=1)", "f(b, a=1)", True),
        ("f(a, b=1)", "f(a, *, b=1)", True),
        ("f(a, b=1)", "f(a, b=1, c=2)", True),
        ("f(a, *, b=1)", "f(a, *, b=2)", True),
        ("f(a, *, b=1)", "f(a)", True),
        ("f(a)", "f(a, *, required)", True),
        ("Config.seed=0", "Config.seed=1", True),
        ("Norm.eps", "Norm.eps()", True),
    ],
)
def test_additions_pass_and_changes_do_not(pinned, present, is_break):
    assert bool(broken([pinned], [present, "new_name()"])) == is_break

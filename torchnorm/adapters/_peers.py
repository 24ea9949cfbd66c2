"""The versions of other libraries that the adapters work with."""

import contextlib
import importlib.util
import re
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple


class Peer(NamedTuple):
    package: str
    oldest: tuple[int, int]
    first_unsupported_major: int


# Adapters override their peers' private methods, which a new major version is free to change.
PEERS = {
    "stable_baselines3": Peer("stable-baselines3", oldest=(2, 6), first_unsupported_major=3),
    "rsl_rl": Peer("rsl-rl-lib", oldest=(3, 0), first_unsupported_major=7),
    "skrl": Peer("skrl", oldest=(2, 0), first_unsupported_major=3),
}


@contextlib.contextmanager
def importing(module: str) -> Iterator[None]:
    """Around a peer's imports: raises an ImportError unless a supported version is installed."""
    peer = PEERS[module]
    wanted = f"{peer.package}>={peer.oldest[0]}.{peer.oldest[1]},<{peer.first_unsupported_major}"
    need, fix = f"This adapter needs {wanted}", f'Run: pip install "{wanted}"'
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(f"{need}, which is not installed. {fix}", name=module)
    with contextlib.suppress(metadata.PackageNotFoundError):  # a source folder has no version
        found = metadata.version(peer.package)
        version = tuple(int(number) for number in re.findall(r"\d+", found)[:2])
        if not peer.oldest <= version < (peer.first_unsupported_major,):
            raise ImportError(f"{need}, but {found} is installed. {fix}", name=module)
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"{need}, which failed to import ({error}). {fix}", name=module
        ) from error

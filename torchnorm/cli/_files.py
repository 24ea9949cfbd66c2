"""The commands that evaluate or convert a saved agent."""

import contextlib
import copy
import json as json_format
from pathlib import Path
from typing import Annotated, Any

import tyro

import torchnorm
from torchnorm.cli._env_fn import import_env_fn
from torchnorm.cli._terminal import File, say
from torchnorm.envs import making
from torchnorm.envs.record import difference, record_of
from torchnorm.evaluate import play

MOST_OBSERVATIONS = 4096


class _EvenSample(list[Any]):
    """Keeps every n-th observation, and doubles n whenever it is full."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._seen, self._stride = capacity, 0, 1

    def offer(self, obs: Any) -> None:
        if self._seen % self._stride == 0:
            self.append(copy.deepcopy(obs))
            if len(self) == self._capacity:
                self[:], self._stride = self[::2], 2 * self._stride
        self._seen += 1


def evaluate(
    file: File,
    /,
    env_id: str | None = None,
    env_fn: str | None = None,
    episodes: int = 10,
    seed: int = 0,
    json: bool = False,
) -> None:
    """Play a saved agent, and say on stderr if its observations don't fit its statistics.

    Args:
        file: Any file that holds an agent.
        env_id: By default the environment that the file records.
        env_fn: module:function that makes an environment of your own.
        episodes: How many to play, with deterministic actions.
        seed: Episode i is reset with seed + i.
        json: Print {"returns": [...], "mean_return": ...}.
    """
    agent = torchnorm.load(file)
    named = env_id is not None or env_fn is not None
    if named:
        make = making.env_factory(env_id, import_env_fn(env_fn))
    else:
        make = making.factory_for(agent.env_record)
    values = sum(leaf.size for _, leaf in agent.actor_spec.leaves())
    sample = _EvenSample(max(64, min(MOST_OBSERVATIONS, (1 << 23) // values)))
    with contextlib.closing(make()) as env:
        if not named and (complaint := difference(agent.env_record, record_of(env))):
            raise ValueError(
                f"{complaint} Give the original with --env-fn, or choose with --env-id."
            )
        result = play(agent, env, episodes, seed, sample.offer)
    if json:
        print(json_format.dumps({"returns": result.returns, "mean_return": result.mean_return}))
    else:
        print(f"returns: {', '.join(f'{total:.1f}' for total in result.returns)}")
        print(f"mean return: {result.mean_return:.1f}")
    if agent.obs_norm is not None:
        for finding in torchnorm.diagnose(agent, sample).findings:
            say(f"diagnosis: {finding.message}")


def export(file: File, out: Annotated[Path, tyro.conf.arg(metavar="OUT")], /) -> None:
    """Write an ONNX or torch.export file that takes raw observations.

    Args:
        file: Any file that holds an agent.
        out: Ends in .onnx or .pt2.
    """
    torchnorm.export(torchnorm.load(file), out)
    say(f"Wrote {out}, after checking it against the agent.")

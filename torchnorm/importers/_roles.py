"""Which of a checkpoint's normalizers is the actor's, judged by the names that libraries give."""

import enum
import re
from collections.abc import Collection

_OTHER_NETWORKS = {"amp", "rnd", "disc", "discriminator"}
_NO_OBSERVATIONS = {"value", "val", "reward", "return", "returns", "advantage", "action"}
_CRITICS = {"critic", "value", "vf", "privileged", "teacher", "assymetric", "asymmetric", "central"}


class Role(enum.IntEnum):
    """The lower, the likelier it is the one that a user wants."""

    ACTOR = 0
    CRITIC = 1
    OTHER = 2

    def __str__(self) -> str:
        return (
            "the actor's observations",
            "a critic's or teacher's observations",
            "values, rewards or another network's inputs",
        )[self]


def role_of(name: str, all_names: Collection[str]) -> Role:
    owner, _, own_name = name.rpartition(".")
    words = _words(name.lower().replace("actor_critic", ""))
    if _words(own_name) & _NO_OBSERVATIONS or words & _OTHER_NETWORKS:
        return Role.OTHER
    # In skrl 1 the policy took "states". Since skrl 2 they are what only the critic sees.
    has_sibling = f"{owner}.observation_preprocessor".lstrip(".") in all_names
    is_state = own_name == "state_preprocessor" and has_sibling
    if words & _CRITICS or is_state or own_name == "shared_state_preprocessor":
        return Role.CRITIC
    return Role.ACTOR


def _words(name: str) -> set[str]:
    return set(re.split("[._]", name))

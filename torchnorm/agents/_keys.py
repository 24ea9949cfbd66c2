"""Which entries of a Dict observation the actor and the critic see."""

from collections.abc import Collection, Hashable

from torchnorm.spaces import Spec


def chosen_entries(spec: Spec, keys: Collection[Hashable] | None, name: str = "keys") -> Spec:
    """`spec` with only these keys. None stands for all."""
    if keys is None:
        return spec
    present = [key for key, _ in spec.entries]
    if spec.kind != "Dict" or not set(keys) <= set(present):
        found = f"has the keys {present}" if spec.kind == "Dict" else f"is {spec}"
        raise ValueError(f"{name}={list(keys)} does not fit the observation space, which {found}.")
    return Spec("Dict", entries=tuple(entry for entry in spec.entries if entry[0] in keys))


def used_entries(
    spec: Spec, actor_keys: Collection[Hashable] | None, critic_keys: Collection[Hashable] | None
) -> Spec:
    chosen_entries(spec, actor_keys, "actor_keys")
    chosen_entries(spec, critic_keys, "critic_keys")
    if actor_keys is None or critic_keys is None:
        return spec
    return chosen_entries(spec, [*actor_keys, *critic_keys])

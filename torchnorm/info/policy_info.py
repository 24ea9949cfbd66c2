"""`PolicyInfo`, and the sections of a file that hold it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from torchnorm.envs.record import Record, with_arguments, without_texts
from torchnorm.features import Features, Names, checked_names
from torchnorm.files import archive
from torchnorm.info.probe import Probe, probe_if_usable, read_probe
from torchnorm.info.step_model import StepModel, step_model_in, step_model_section, vector_entries
from torchnorm.spaces import Spec

UNKNOWN_SPACE = Spec("Unknown")
_CARRIED = "_torchnorm_info"


@dataclasses.dataclass(frozen=True)
class PolicyInfo:
    """What is known about a policy, from its agent, its file or its environment."""

    obs_spec: Spec = UNKNOWN_SPACE  # of the entries that it acts on
    action_spec: Spec = UNKNOWN_SPACE
    names: Names | None = None
    record: Record | None = None  # of the environment that it was trained or saved in
    probe: Probe | None = None
    step_model: StepModel | None = None
    is_behind_wrapper: bool = False  # it takes what a wrapper with `norm=` has normalized

    @property
    def has_spaces(self) -> bool:
        return self.obs_spec is not UNKNOWN_SPACE

    @property
    def features(self) -> Features:
        return Features(self.obs_spec, self.names)

    def with_spaces(self, obs_spec: Spec, action_spec: Spec) -> "PolicyInfo":
        return dataclasses.replace(self, obs_spec=obs_spec, action_spec=action_spec)

    def without_unfit_step_model(self) -> "PolicyInfo":
        """Drops a step model that is for other spaces, such as one inside a user's module."""
        model = self.step_model
        sizes = vector_entries(self.obs_spec).total_size, self.action_spec.size
        fits = model is None or (model.observation_size, model.action_size) == sizes
        return self if fits else dataclasses.replace(self, step_model=None)

    def require_fit(self, obs_spec: Spec, action_spec: Spec) -> None:
        for name, own, given in (
            ("observation", self.obs_spec, obs_spec),
            ("action", self.action_spec, action_spec),
        ):
            if not own.fits(given, bounds=name == "action"):
                raise ValueError(f"The policy's {name} space is {own}, which does not fit {given}.")

    def environment_section(self) -> dict[str, object]:
        spaces = {"observation_space": self.obs_spec, "action_space": self.action_spec}
        stored = {name: space.to_plain() for name, space in spaces.items()}
        facts = {"record": self.record and without_texts(self.record), **stored}
        return {"environment": {**facts, "is_behind_wrapper": self.is_behind_wrapper}}

    def completed_by(self, sections: Mapping[str, Any], needs_probe: bool) -> "PolicyInfo":
        """Adds what a file's sections hold. Unless it `needs_probe`, a bad one gives a warning."""
        info, read = self, read_probe if needs_probe else probe_if_usable
        if environment := sections.get("environment"):
            specs = (Spec.from_plain(environment[f"{n}_space"]) for n in ("observation", "action"))
            info = dataclasses.replace(
                info.with_spaces(*specs),
                record=environment["record"],
                is_behind_wrapper=environment.get("is_behind_wrapper", False),
            )
        if info.record and (arguments := sections.get("trainer", {}).get("env_kwargs")):
            info = dataclasses.replace(info, record=with_arguments(info.record, arguments))
        spaces = info.obs_spec, info.action_spec
        names = checked_names(
            info.names or sections.get("names"), *(spaces if info.has_spaces else (None, None))
        )
        probe = (
            read(sections["probe"], *spaces) if info.has_spaces and "probe" in sections else None
        )
        step_model = step_model_in(sections) or info.step_model
        return dataclasses.replace(info, names=names, probe=probe, step_model=step_model)


def carry(module: nn.Module, names: Names | None, step_model: StepModel | None) -> None:
    """Lets a user's module take these from one file to the next, as text that any copy has."""
    sections = {"names": names} | step_model_section(step_model)
    vars(module).pop(_CARRIED, None)
    if any(sections.values()):
        vars(module)[_CARRIED] = archive.to_text(sections)


def carried_by(module: nn.Module) -> PolicyInfo:
    text = vars(module).get(_CARRIED)
    return PolicyInfo().completed_by(archive.from_text(text) if text else {}, needs_probe=False)

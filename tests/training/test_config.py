import dataclasses

import pytest

from torchnorm import options
from torchnorm.training.config import Config, hyperparameter


@dataclasses.dataclass(frozen=True)
class Extended(Config):
    weight_decay: float = 0.0
    warm_up: int = hyperparameter(1, options.count)


def test_a_field_without_a_rule_takes_any_value_of_its_type():
    assert Extended().weight_decay == 0 and Extended(weight_decay=-1).weight_decay == -1.0
    with pytest.raises(ValueError, match="weight_decay must be a number, got 'a lot'"):
        Extended(weight_decay="a lot")


def test_a_field_brings_its_own_rule():
    with pytest.raises(ValueError, match="warm_up must be an integer, 1 or more, got 0"):
        Extended(warm_up=0)

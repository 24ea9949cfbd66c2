"""The agent with a memory."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm import options
from torchnorm.agents.actions import GaussianActions, new_actions
from torchnorm.agents.base import Agent
from torchnorm.agents.networks import OwnNetworks
from torchnorm.agents.recurrent_network import RecurrentNetwork
from torchnorm.agents.stepping import Stepping, state_array
from torchnorm.fusing.chain import CannotFuse, Chain
from torchnorm.fusing.layers import through_child
from torchnorm.fusing.runners import LiveKernel
from torchnorm.normalizers.inputs import Observation, as_tensor, is_compiling
from torchnorm.spaces import Spec, to_spec

_FLOAT32 = np.dtype("float32")


class RecurrentAgent(Stepping, Agent):
    """A normalizer, an LSTM or a GRU, and an MLP, as one module that takes raw observations.

    The importers build one. It has no critic, and no trainer takes it. With `act` and `reset` it
    keeps its own state, and with `step` you do.

    Args:
        observation_space: The space of one observation.
        action_space: A Box, Discrete or MultiDiscrete.
        rnn_type: `lstm` or `gru`.
        rnn_size: The width of each recurrent layer.
        rnn_layers: How many recurrent layers there are.
        hidden_sizes: The widths of the hidden layers after them.
        sizes_before: The widths of layers before them.
        layer_norm: Whether a `LayerNorm` follows them.
        concat_input: Whether they also get the observation, beside the layers before them.
        concat_output: Whether the layers after them also get the observation.
        state_dependent_std: Whether the last layer also gives the log of each standard deviation.
        activation: As for every `Agent`, and so are `normalize_obs`, `actor_keys` and `layout`.
        action_mapping: As for a `PPOAgent`, and so are `init_std`, `clip_actions` and
            `clip_observations`.
    """

    _KIND, _ROLES = "recurrent", ("actor",)
    actor: RecurrentNetwork

    def __init__(
        self,
        observation_space: object,
        action_space: object,
        *,
        rnn_type: str = "lstm",
        rnn_size: int = 256,
        rnn_layers: int = 1,
        hidden_sizes: Sequence[int] = (64, 64),
        sizes_before: Sequence[int] = (),
        layer_norm: bool = False,
        concat_input: bool = False,
        concat_output: bool = False,
        state_dependent_std: bool = False,
        activation: str | type[nn.Module] = "tanh",
        normalize_obs: bool = True,
        actor_keys: Sequence[Hashable] | None = None,
        layout: Sequence[Mapping[str, Any]] | None = None,
        action_mapping: str = "scale",
        init_std: float = 1.0,
        clip_actions: float | None = None,
        clip_observations: float | None = None,
    ) -> None:
        super().__init__(locals())
        self.actions = new_actions(self._action_spec, self._options, init_std)
        if state_dependent_std and not isinstance(self.actions, GaussianActions):
            raise ValueError("state_dependent_std= is for actions in a Box.")
        own = OwnNetworks(None, None, None)
        outputs = self.actions.size * (2 if state_dependent_std else 1)
        encoder, width = self._new_encoder(own, self._actor_spec)
        self.actor = RecurrentNetwork(encoder, width, outputs, self._options)
        self._finish(own)

    def _used(self, observation_space: object) -> Spec:
        return self._spec_of("actor", to_spec(observation_space))

    def forward(self, obs: Observation, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """What `step` gives for raw `obs` and `state`, as tensors. Nothing learns."""
        output, state = self._output_and_state(obs, state)
        return self.actions(self.actions.mode(output[..., : self.actions.size])), state

    def _output_and_state(self, obs: Observation, state: object) -> tuple[Tensor, Tensor]:
        state = None if state is None else as_tensor(state, self._device())
        return self.actor(self._normalized(obs, self._actor_entries), state)

    def step(
        self, obs: Observation, state: Any = None, deterministic: bool = True
    ) -> tuple[Any, np.ndarray]:
        """The action to pass to `env.step` and the next state, as NumPy. The agent does not change.

        Args:
            obs: One raw observation, or a batch.
            state: What the last call gave, or None at an episode's start. It has a vector for each
                row, so in a batch, `state[dones] = 0` starts those rows anew.
            deterministic: If false, the action is sampled.
        """
        is_ready = (
            type(state) is np.ndarray and state.dtype is _FLOAT32 and state.flags.c_contiguous
        )
        if not (is_ready or state is None):
            state = state_array(state)
        if deterministic is not True:
            deterministic = options.flag("deterministic", deterministic)
        result = (
            self._action_kernel.run(obs, state) if deterministic and not is_compiling() else None
        )
        if result is None:
            result = self._step_in_torch(obs, state, deterministic)
        elif result[0].dtype is self._finished_dtype:
            return result
        return self._for_the_env(result[0]), result[1]

    @torch.inference_mode()
    def _step_in_torch(
        self, obs: Observation, state: object, deterministic: bool
    ) -> tuple[Tensor, np.ndarray]:
        action, state = self(obs, state) if deterministic else self._sample(obs, state)
        return action, state.float().numpy(force=True)

    def _sample(self, obs: Observation, state: object) -> tuple[Tensor, Tensor]:
        (output, state), actions = self._output_and_state(obs, state), self.actions
        centre, log_std = output[..., : actions.size], output[..., actions.size :]
        noise = actions.fill_noise(centre.new_empty(centre.shape))
        noise = noise * log_std.exp() if self._options["state_dependent_std"] else noise
        return actions(actions.sample(centre, noise)), state

    @functools.cached_property
    def _action_kernel(self) -> LiveKernel:
        return LiveKernel(self, self._chain_of_step, only_kernel=True)

    def _chain_of_step(self, chain: Chain) -> Chain:
        with chain.reader.calling(self):
            output = self._chain_to("actor", chain).reshaped((self.actions.size,))
            return through_child(self, "actions", output)

    def _extend_chain(self, chain: Chain) -> NoReturn:
        raise CannotFuse("it has a memory. Its own act() and step() run in the kernel")

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.reset()  # what other weights have remembered means nothing to these

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(
            'For TorchScript, use torchnorm.export(agent, "policy.pt", like="isaaclab").'
        )

agent:
  class: PPO
  experiment:
    checkpoint_interval: 0
    write_interval: 0
  mini_batches: 1
  observation_preprocessor: RunningStandardScaler
  observation_preprocessor_kwargs:
    clip_threshold: 1.5
  rewards_shaper_scale: 0.5
  rollouts: 4
  state_preprocessor: null
  value_preprocessor: RunningStandardScaler
memory:
  class: RandomMemory
  memory_size: -1
models:
  policy:
    class: GaussianMixin
    network:
    - activations: elu
      input: OBSERVATIONS
      layers:
      - 6
      - 4
      name: net
    output: ACTIONS
  separate: false
  value:
    class: DeterministicMixin
    network:
    - activations: elu
      input: OBSERVATIONS
      layers:
      - 6
      - 4
      name: net
    output: ONE
seed: 0
trainer:
  class: SequentialTrainer
  close_environment_at_exit: false
  disable_progressbar: true
  headless: true
  timesteps: 8

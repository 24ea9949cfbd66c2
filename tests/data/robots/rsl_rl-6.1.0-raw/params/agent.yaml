actor:
  activation: elu
  class_name: MLPModel
  distribution_cfg:
    class_name: GaussianDistribution
    init_std: 0.4
  hidden_dims: !!python/tuple
  - 6
  - 4
  obs_normalization: false
algorithm:
  class_name: PPO
  desired_kl: 0.02
  gamma: 0.9
  num_learning_epochs: 2
  num_mini_batches: 2
  schedule: adaptive
  value_loss_coef: 0.7
clip_actions: 0.5
critic:
  activation: elu
  class_name: MLPModel
  hidden_dims: !!python/tuple
  - 4
  obs_normalization: false
num_steps_per_env: 6
obs_groups:
  actor: !!python/tuple
  - policy
  critic: !!python/tuple
  - critic
save_interval: 99

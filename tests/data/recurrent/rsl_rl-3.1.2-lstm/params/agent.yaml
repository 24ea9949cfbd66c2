algorithm:
  class_name: PPO
  desired_kl: 0.02
  gamma: 0.9
  num_learning_epochs: 2
  num_mini_batches: 2
  schedule: adaptive
  value_loss_coef: 0.7
clip_actions: 3.0
num_steps_per_env: 6
obs_groups:
  critic: !!python/tuple
  - critic
  policy: !!python/tuple
  - scan
  - policy
policy:
  activation: elu
  actor_hidden_dims:
  - 6
  - 4
  actor_obs_normalization: true
  class_name: ActorCriticRecurrent
  critic_hidden_dims:
  - 4
  critic_obs_normalization: true
  init_noise_std: 0.4
  rnn_hidden_dim: 4
  rnn_num_layers: 2
  rnn_type: lstm
save_interval: 99

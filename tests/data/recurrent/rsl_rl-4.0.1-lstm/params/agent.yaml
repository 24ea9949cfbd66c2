actor:
  activation: elu
  class_name: RNNModel
  hidden_dims: !!python/tuple
  - 6
  - 4
  obs_normalization: true
  rnn_hidden_dim: 4
  rnn_num_layers: 2
  rnn_type: lstm
  stochastic: true
algorithm:
  class_name: PPO
  desired_kl: 0.02
  gamma: 0.9
  num_learning_epochs: 2
  num_mini_batches: 2
  schedule: adaptive
  value_loss_coef: 0.7
clip_actions: 3.0
critic:
  activation: elu
  class_name: RNNModel
  hidden_dims: !!python/tuple
  - 4
  obs_normalization: true
  rnn_hidden_dim: 4
  rnn_num_layers: 2
  rnn_type: lstm
num_steps_per_env: 6
obs_groups:
  actor: !!python/tuple
  - scan
  - policy
  critic: !!python/tuple
  - critic
save_interval: 99

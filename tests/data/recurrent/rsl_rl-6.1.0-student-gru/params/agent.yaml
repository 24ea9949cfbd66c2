algorithm:
  class_name: Distillation
clip_actions: 3.0
num_steps_per_env: 6
obs_groups:
  student: !!python/tuple
  - scan
  - policy
  teacher: !!python/tuple
  - critic
save_interval: 99
student:
  activation: elu
  class_name: RNNModel
  distribution_cfg:
    class_name: GaussianDistribution
    init_std: 0.4
  hidden_dims: !!python/tuple
  - 6
  - 4
  obs_normalization: true
  rnn_hidden_dim: 4
  rnn_num_layers: 2
  rnn_type: gru
teacher:
  activation: elu
  class_name: RNNModel
  hidden_dims: !!python/tuple
  - 4
  obs_normalization: true
  rnn_hidden_dim: 4
  rnn_num_layers: 2
  rnn_type: gru

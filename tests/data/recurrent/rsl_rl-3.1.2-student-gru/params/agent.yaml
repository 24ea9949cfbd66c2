algorithm:
  class_name: Distillation
clip_actions: 3.0
num_steps_per_env: 6
obs_groups:
  policy: !!python/tuple
  - scan
  - policy
  teacher: !!python/tuple
  - critic
policy:
  activation: elu
  class_name: StudentTeacherRecurrent
  init_noise_std: 0.4
  rnn_hidden_dim: 4
  rnn_num_layers: 2
  rnn_type: gru
  student_hidden_dims:
  - 6
  - 4
  student_obs_normalization: true
  teacher_hidden_dims:
  - 4
  teacher_obs_normalization: true
save_interval: 99

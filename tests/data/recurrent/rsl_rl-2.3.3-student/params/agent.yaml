algorithm:
  class_name: Distillation
clip_actions: 3.0
empirical_normalization: true
num_steps_per_env: 6
policy:
  activation: elu
  class_name: StudentTeacher
  init_noise_std: 0.4
  student_hidden_dims:
  - 6
  - 4
  teacher_hidden_dims:
  - 4
save_interval: 99

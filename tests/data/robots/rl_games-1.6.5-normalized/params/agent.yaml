params:
  algo:
    name: a2c_continuous
  config:
    device_name: cpu
    env_name: rlgpu
    name: run
    normalize_input: true
    normalize_value: true
    reward_shaper:
      scale_value: 0.5
  env:
    clip_actions: 2.0
    clip_observations: 9.0
  model:
    name: continuous_a2c_logstd
  network:
    mlp:
      activation: swish
      initializer:
        name: default
      units:
      - 6
      - 4
    name: actor_critic
    separate: false
    space:
      continuous:
        fixed_sigma: true
        mu_activation: None
        mu_init:
          name: default
        sigma_activation: None
        sigma_init:
          name: const_initializer
          val: 0

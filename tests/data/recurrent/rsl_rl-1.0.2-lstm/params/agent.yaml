policy:
  activation: elu

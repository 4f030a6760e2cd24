defaults: [_self_, trainer: default]
model:
  lr: 0.1

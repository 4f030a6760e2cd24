defaults: [_self_, trainer: default]
learning_rate: 0.1

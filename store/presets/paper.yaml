# The ensemble paper's recipe as published, with depth floored at 1 mm.
split: {by: image, held_out: 0.2}
size: [426, 560]
base:
  network: {backbone: Intel/dpt-large, size: [384, 512], head: paper}
  training: &adam
    loss: gnll
    nll_beta: 0
    sirmse_weight: 0
    augment: false
    epochs: 5
    batch_size: 1
    learning_rate: 1.0e-5
    encoder_learning_rate: 1.0e-5
    weight_decay: 0
    schedule: constant
    max_gradient_norm: null
rooms: {fallback: places365}
experts:
  training: {<<: *adam, epochs: 10, learning_rate: 2.0e-6, encoder_learning_rate: 2.0e-6}
meta:
  network: {weighting: scaled, tau: 1, inputs: paper, width: 64, batch_norm: true, stride: 1}
  training:
    data: fitted
    alpha: 1
    beta: 0.01
    gamma: 1.0e-4
    sirmse_weight: 0
    augment: false
    epochs: 10
    batch_size: 1
    learning_rate: 2.0e-6
    weight_decay: 0
    schedule: constant
    max_gradient_norm: null
runtime: {precision: float32, compile: false}

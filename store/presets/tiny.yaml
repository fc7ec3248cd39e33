# A small DPT from scratch: no download, and a few minutes on two cores.
size: [48, 64]
base:
  network: {backbone: tiny, size: [96, 128], width: 32}
  training: {epochs: 12, learning_rate: 1.0e-3, encoder_learning_rate: 1.0e-3}
experts:
  training: {epochs: 2, learning_rate: 2.0e-4}
members:
  mirrored: {mirror: true}
meta:
  network: {width: 8}
  training: {epochs: 6}
# Too small to gain from either.
runtime: {precision: float32, compile: false}

size: [24, 32]
base:
  network: {size: [32, 64], width: 8}
  training: {epochs: 2}
rooms: {min_images: 4}
experts:
  training: {epochs: 1, batch_size: 4}
meta:
  network: {width: 2}
  training: {epochs: 2, folds: 2, batch_size: 4}
ood:
  accept: 0.9
  training: {epochs: 1}
runtime: {precision: float32, workers: 0}

# One network: a light decoder on a frozen DINOv2-base, with the detector and calibrated intervals.
size: [216, 288]
keep_aspect: true
base:
  network: {backbone: facebook/dinov2-base, size: [252, 336], decoder: light, width: 128, dropout: 0.2}
  training: {optimiser: muon, epochs: 20, learning_rate: 2.0e-3, weight_decay: 0.2, gradient_weight: 8, max_zoom: 2.2}
experts: null
meta:
  network: {sharpen: 0.014}
ood:
  training: {epochs: 60, learning_rate: 1.0e-3, schedule: plateau}
  bayescap: {width: 16, blocks: 8}
runtime: {feature_cache_gb: 64}

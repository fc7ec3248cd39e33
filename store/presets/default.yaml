# One network: a light decoder on a frozen DINOv2-large.
size: [240, 320]
keep_aspect: true
base:
  network: {backbone: facebook/dinov2-large, size: [308, 406], decoder: light, width: 128, dropout: 0.2}
  training:
    optimiser: muon
    epochs: 48
    learning_rate: 2.0e-3
    weight_decay: 0.2
    gradient_weight: 8
    augment: false
experts: null
meta:
  network: {sharpen: 0.014}
ood:
  training: {epochs: 60, learning_rate: 1.0e-3, schedule: plateau}
  bayescap: {width: 16, blocks: 8}
runtime: {feature_cache_gb: 64}

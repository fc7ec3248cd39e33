# Two networks: the shape from DINOv2-large, and the detail from DPT-Large. Both stay frozen.
size: [240, 320]
keep_aspect: true
base:
  network: {backbone: facebook/dinov2-large, size: [308, 406], decoder: light, width: 128, dropout: 0.2}
  training:
    optimiser: muon
    epochs: 16
    learning_rate: 2.0e-3
    weight_decay: 0.2
    gradient_weight: 8
    augment: false
experts: null
members:
  dpt_large:
    network: {backbone: Intel/dpt-large, size: [224, 288]}
meta:
  network: {detail: 0.02, sharpen: 0.014, stride: 4}
  training: {epochs: 4}
ood:
  training: {epochs: 60, learning_rate: 1.0e-3, schedule: plateau}
  bayescap: {width: 16, blocks: 8}
runtime: {feature_cache_gb: 64}

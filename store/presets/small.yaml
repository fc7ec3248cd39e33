# Room experts and several views, as small decoders on frozen encoders that differ.
size: [120, 160]
base:
  network: {backbone: facebook/dinov2-small, size: [210, 280], width: 48, dropout: 0.1}
  training: &decoder {epochs: 30, learning_rate: 2.0e-3}
experts:
  training: {epochs: 3, learning_rate: 2.0e-4}
members:
  mirrored: {mirror: true}
  enlarged: {size: [252, 336]}
  dinov2_base:
    network: {backbone: facebook/dinov2-base, size: [210, 280], width: 48, dropout: 0.1}
    training: {<<: *decoder, epochs: 24}
  dinov2_base_mirrored: {source: dinov2_base, mirror: true}
  dpt_large:
    network: {backbone: Intel/dpt-large, size: [224, 288]}
meta:
  training: {epochs: 12}

# One network: Depth Anything V2 Small, fine-tuned gently so that it keeps its edges. Its accuracy is unmeasured.
size: [364, 490]
keep_aspect: true
base:
  network: {backbone: depth-anything/Depth-Anything-V2-Small-hf, size: [364, 490]}
  training: {epochs: 5, learning_rate: 5.0e-5, encoder_learning_rate: 5.0e-6}
experts: null
meta:
  network: {sharpen: 0.005}
ood:
  training: {epochs: 60, learning_rate: 1.0e-3, schedule: plateau}
  bayescap: {width: 16, blocks: 8}

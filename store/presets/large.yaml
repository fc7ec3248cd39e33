# For a GPU: DPT-Large fine-tuned whole, experts on its encoder, and a distilled model. Its accuracy is unmeasured.
size: [426, 560]
base:
  network: {backbone: Intel/dpt-large, size: [384, 512]}
  training: &whole {epochs: 5, batch_size: 16, learning_rate: 5.0e-5, encoder_learning_rate: 1.0e-5}
experts:
  training: {epochs: 3, batch_size: 16, learning_rate: 1.0e-5}
meta:
  network: {stride: 4}
  training: {epochs: 6}
distillation: {<<: *whole, epochs: 2, learning_rate: 1.0e-5, encoder_learning_rate: 2.0e-6}

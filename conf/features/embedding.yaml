# @package _global_
defaults:
  - override /view: embedding
  - override /scheme: herding
  - override /classifier: nearest_mean

features:
  name: embedding
  _target_: pipeline.EmbeddingFeatures
  model: edgeface # or the path of an ONNX file
  input_mean: 127.5
  input_std: 127.5
  channel_order: rgb
  preset:
    resolution: 112x112 # The network takes no other.
    epsilon: 0.2

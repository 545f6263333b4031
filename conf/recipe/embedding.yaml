# @package _global_
# EdgeFace, or any ONNX network. The features set the default view, scheme and classifier.
defaults:
  - override /features: embedding

recipe: embedding

# @package _global_
# lumipick task=cluster dataset.path=unlabeled hydra.run.dir=clusters
defaults:
  - override /dataset: folder
  - override /recipe: embedding

task: cluster
T: null

# @package _global_
# lumipick experiment=subsets dataset=yaleb dataset.path=CroppedYale.zip
# The one frontal image, then all of subset 1, against subsets 2 to 5.
defaults:
  - override /protocol: subsets
  - override /scheme: all

experiment: subsets

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      protocol.pool: "[frontal],[1]"
      recipe: paper,texture,fused

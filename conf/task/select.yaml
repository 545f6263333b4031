# @package _global_
# lumipick task=select dataset=folder dataset.path=photos T=4
defaults:
  - override /recipe: auto

task: select
T: 4

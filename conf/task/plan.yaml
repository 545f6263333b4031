# @package _global_
# lumipick task=plan dataset=yaleb dataset.path=CroppedYale.zip T=5
defaults:
  - override /scheme: coverage

task: plan

# @package _global_
# lumipick experiment=table1 dataset=yaleb dataset.path=CroppedYale.zip
experiment: table1

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      T: 16,20,24,28,32
      scheme: table1,random

# @package _global_
# lumipick experiment=figure3 dataset=yaleb dataset.path=CroppedYale.zip
# From a pool of 32, s1 and s7 cannot reach T=20, and are skipped there as in the paper.
experiment: figure3
resolution: "${by_T:${T},{8:12x10,12:16x12,16:20x16},32x16}"

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      T: 8,12,16,20
      scheme: s1,s2,s3,s4,s5,s6,s7,s8,random

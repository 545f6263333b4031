# @package _global_
# lumipick experiment=beyond dataset=yaleb dataset.path=CroppedYale.zip
experiment: beyond

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      features: pixels,illumination-normalised
      T: 1,2,3,4,6,8,12,16
      scheme: s5,random,coverage,pivoted_qr,facility_location

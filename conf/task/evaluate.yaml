# @package _global_
# lumipick dataset=yaleb dataset.path=CroppedYale.zip T=16 scheme=s5
task: evaluate

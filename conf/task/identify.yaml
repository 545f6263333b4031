# @package _global_
# lumipick task=identify gallery=kept/gallery.npz probes=new_photos
defaults:
  - override /dataset: folder
  - override /recipe: auto

task: identify
T: null

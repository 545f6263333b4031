# @package _global_
# lumipick task=enrol gallery=kept/gallery.npz dataset=folder dataset.path=more_photos
defaults:
  - override /dataset: folder
  - override /recipe: auto

task: enrol
T: null # the gallery's own

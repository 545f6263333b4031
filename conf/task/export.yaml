# @package _global_
# lumipick task=export gallery=kept/gallery.npz hydra.run.dir=exported
task: export

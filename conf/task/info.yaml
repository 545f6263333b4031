# @package _global_
# lumipick task=info gallery=kept/gallery.npz
task: info

# @package _global_
# lumipick task=edit gallery=kept/gallery.npz rename=[anne,ann] remove_images=[bob/3.jpg]
task: edit

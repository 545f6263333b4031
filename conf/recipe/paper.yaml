# @package _global_
# The groups' own defaults: scheme 5 and SRC, on pixels.
recipe: paper

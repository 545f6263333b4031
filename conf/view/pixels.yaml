# What ranking and selection compare. Its resolution is `resolution` if that is set, else 32x16.
name: pixels
_target_: pipeline.Pixels
resolution: null

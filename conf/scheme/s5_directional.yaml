# Scheme 5, with each group's draws spread by light direction.
name: s5_directional
_target_: pipeline.DirectionalSelector
ratios: [1, 1, 3, 3]

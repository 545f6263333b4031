# Yale B's lighting subsets, 1 to 5. `frontal` is the one light on the camera's axis.
name: subsets
_target_: pipeline.SubsetsProtocol
pool: [1]
probes: [2, 3, 4, 5]

# One random half of the lights is the pool of every subject.
name: shared_lights
_target_: pipeline.SharedLightsProtocol
split_seed: null

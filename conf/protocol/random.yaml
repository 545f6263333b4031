name: random
_target_: pipeline.RandomProtocol
split_seed: null

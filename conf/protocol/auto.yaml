name: auto
_target_: pipeline.AutoProtocol

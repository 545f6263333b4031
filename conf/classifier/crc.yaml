name: crc
_target_: pipeline.CRCClassifier
alpha: 0.001

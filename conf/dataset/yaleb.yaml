# Extended Yale B, cropped: the directory or the zip as downloaded.
name: yaleb
_target_: pipeline.load_yaleb
path: null
include_bad: false

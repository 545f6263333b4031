# A CSV file with path and subject, and optionally split, group, light, azimuth, elevation
# and quality. Any other column is available to group_by and to selectors.
name: manifest
_target_: pipeline.load_manifest
path: null
encoding: null # UTF-8

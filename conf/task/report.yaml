# @package _global_
# lumipick task=report
task: report

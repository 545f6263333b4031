# The counts that the paper prints for each T of its Table 1, and s5 at any other T.
name: table1
_target_: pipeline.RatioSelector
ratios: "${by_T:${T},{16:[2,2,6,6],20:[2,2,8,8],24:[2,6,8,8],28:[4,8,8,8],32:[8,8,8,8]},[1,1,3,3]}"

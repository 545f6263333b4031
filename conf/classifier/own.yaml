# For a class of your own, named by classifier._target_.
_target_: null

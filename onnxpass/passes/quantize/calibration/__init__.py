"""What `quantize` learns from data. It runs a flattened copy of the model, and changes nothing.

layers.py      the copy, and each site in each call as a *layer*
ranges.py      the extent and the histogram of an activation, and the quantizer that suits them
smoothing.py   factors that move outlier channels into the weights
rounding.py    the moments of a layer's input, and the codes and the bias that suit them
measuring.py   the two runs over the samples that gather all this
ranking.py     how much each module adds to the error of the outputs
"""

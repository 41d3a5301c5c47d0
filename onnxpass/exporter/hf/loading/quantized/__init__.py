"""Reading quantized checkpoints, with none of the packages that wrote them.

settings.py        finding the quantization's settings, and refusing those that are not understood
formats.py         each format's tensors as codes, scales and zero points
plain_decoding.py  a second decoder of each format, which `--verify` compares with
reading.py         a checkpoint's tensors, with each quantized weight as lazy floats
"""

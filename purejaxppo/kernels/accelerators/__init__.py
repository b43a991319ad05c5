"""Ways to compute the same results with fewer kernels on a GPU or a TPU. None has been timed.

A kernel here is one program that XLA launches on the device. With small networks, a launch takes
longer than the arithmetic in it. XLA fuses elementwise operations into one kernel, but a matrix
product, a reduction or a store into a scan's output usually needs its own.
"""

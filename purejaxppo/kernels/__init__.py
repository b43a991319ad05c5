"""Code that exists only for speed. Each fast way stands beside the plain one that tests hold it to.

Nothing here changes what training computes, beyond rounding, so you can learn PPO without reading
it. `target.py` says which platform code is being traced for, and the other files choose by that.
`compiler/` turns a function into machine code for a CPU, and `rows.py` is the way to call it.
`accelerators/` is for GPUs and TPUs.
"""

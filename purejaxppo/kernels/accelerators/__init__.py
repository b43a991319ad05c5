"""What a GPU or a TPU does in its own way, to launch fewer kernels. None of it has been timed."""

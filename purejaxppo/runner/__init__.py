"""Training many members: their placement on devices, compiled programs, and the host's loop."""

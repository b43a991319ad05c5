"""Running many members: placement on devices, compiled programs and the host's loop."""

"""Simulators that are ordinary Python, and so step on the host."""

"""Encoders built from the observation space, memory, and action heads."""

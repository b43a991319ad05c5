"""The public functions that join the other parts, such as `pj.run`, and what they return."""

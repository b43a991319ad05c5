"""From a plan to machine code that XLA can call."""

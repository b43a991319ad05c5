"""Simulators that are ordinary Python, and so step on the host, outside the compiled program.

A step goes through four layers:

1. `vector.HostVectorEnv` is what the compiled program steps.
2. `callback.call_host` leaves the program, once for all members.
3. `pool.Pool` finds each member's simulators.
4. `simulators.Simulators`, which an adapter implements, steps the library's environments.
"""

"""The front end: from a jaxpr to a plan, which says what runs in the kernel and where its rows are.

| File | Does |
|---|---|
| `inlining.py` | Turns a jaxpr into a `Block`, with every call inlined |
| `decompositions.py` | Rewrites rare primitives as simpler ones, on the way |
| `axes.py` | Says for each primitive which axes of its inputs and outputs correspond |
| `rows.py` | Follows the axis of rows through the block, and declines if rows are mixed |
| `partition.py` | Decides for each operation whether it runs before, in or after the kernel |
| `plan.py` | Puts those three parts together as a `Plan` |
| `tiling.py` | Chooses how many rows a tile has, and how many threads run |
"""

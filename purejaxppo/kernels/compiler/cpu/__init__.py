"""The back end: it writes LLVM IR for a CPU, compiles that, and lets XLA call the result.

Each of the first five files builds on those before it.

| File | Holds |
|---|---|
| `values.py` | `Value`, a vector with one number for each row. Its operators write instructions. |
| `code.py` | `Code`, the text of the function that is being written, with its loops and branches |
| `memory.py` | `Buffer`, a piece of memory, and the allocation of scratch memory |
| `arrays.py` | `Strided` and `Lazy`, the two kinds of array whose elements are `Value`s |
| `tile.py` | `Tile`, with which the rules allocate, copy and map such arrays |
| `transposition.py` | Loading rows from XLA's arrays into lanes, and storing them back |
| `processor.py` | How wide the processor's vectors are, and how many registers it has |
| `handler.py` | The function that XLA calls, which shares the tiles among threads |
| `machine_code.py` | Compiling the IR with LLVM, and caching the result |
"""

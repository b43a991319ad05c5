"""Fingerprints of users' environments and code, by which a run knows what it was trained on.

A fingerprint is a dict of hashes and numbers that JSON can hold. A run stores them. When it is
resumed or compared with another run, `differences` says what has changed.

| File | Holds |
|---|---|
| `comparing.py` | The keys of a fingerprint, and the differences between two |
| `digests.py` | The hash of some text and arrays |
| `functions.py` | The hash of one Python function |
| `objects.py` | The fingerprint of a Python object, with all the code and data that it leads to |
| `inspection.py` | Reading an object's attributes without running the user's code |
| `user_code.py` | Telling the user's code from a library's |
| `programs.py` | The fingerprint of a traced JAX program |
| `settings.py` | The fingerprint of a setting's value, or of an algorithm's file |
"""

from purejaxppo.fingerprints.comparing import Fingerprint, differences

__all__ = ["Fingerprint", "differences"]

"""Fingerprints of users' environments and code, by which a run knows what it trained on.

A fingerprint is a dict that JSON can hold. `comparing` describes its keys.
"""

from purejaxppo.fingerprints.comparing import Fingerprint, differences

__all__ = ["Fingerprint", "differences"]

"""A digest of text and arrays, which becomes one entry of a fingerprint.

A *digest* is a short hash. A *fingerprint* is a dict by which a run tells whether the user's code
or data has changed, and each *entry* in it stands for one value.
"""

from hashlib import sha256
from typing import Any

import numpy as np


class Digest:
    """Add text and arrays to it, and then ask for its `entry`. The order of adding matters."""

    def __init__(self) -> None:
        self._hash = sha256()
        self._float_sum = 0.0
        self._float_count = 0

    def add_text(self, text: str) -> None:
        """Add text to the hash.

        The length goes in first, so that "ab" and "c" don't give the same as "a" and "bc".
        """
        self._hash.update(f"{len(text)}:{text}".encode(errors="surrogatepass"))

    def add_array(self, array: np.ndarray) -> None:
        """Hash an array's shape and its numbers, whatever the width of their dtype.

        Floats are hashed as float32, since processors may differ in the last digit of a float64.
        """
        self.add_text(str(array.shape))
        if array.dtype.kind == "f":
            with np.errstate(over="ignore"):
                array = array.astype(np.float32)
        elif array.dtype.kind in "biu":
            array = array.astype(np.int64)
        self._hash.update(array.tobytes())

    def add_rounded_array(self, array: np.ndarray) -> None:
        """Add floats that JAX may have computed, whose rounding differs by version and device.

        The finite ones go into a weighted sum, which can be compared with a tolerance.
        """
        values = array.astype(np.float64).ravel()
        is_finite = np.isfinite(values)
        self.add_text(str(array.shape))
        self.add_array(values[~is_finite].astype(str))
        # Each position has another weight, so that swapping two values changes the sum.
        positions = np.arange(self._float_count, self._float_count + len(values))
        weights = 0.5 + (positions * np.sqrt(2)) % 1
        # arcsinh grows like a logarithm, so a large value's rounding adds only a small error.
        compressed = np.arcsinh(np.where(is_finite, values, 0.0))
        self._float_sum += float(weights @ compressed)
        self._float_count += len(values)

    def entry(self) -> Any:
        """The digest as text, or a dict if `add_rounded_array` has added any floats.

        Another device may round those floats differently, which would change a hash. So the dict
        holds their sum, which is compared with a tolerance, and the digest of everything else.
        """
        digest = self._hash.hexdigest()[:16]
        if self._float_count == 0:
            return digest
        return {"digest": digest, "sum": self._float_sum, "count": self._float_count}

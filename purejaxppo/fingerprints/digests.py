"""A digest of text and arrays, which is one entry of a fingerprint."""

from hashlib import sha256
from typing import Any

import numpy as np


class Digest:
    def __init__(self) -> None:
        self._hash = sha256()
        self._sum, self._count = 0.0, 0

    def add_text(self, text: str) -> None:
        self._hash.update(f"{len(text)}:{text}".encode(errors="surrogatepass"))

    def add_array(self, array: np.ndarray) -> None:
        """Floats count as float32, since processors may round a float64's last digit otherwise."""
        self.add_text(str(array.shape))
        if array.dtype.kind == "f":
            with np.errstate(over="ignore"):
                array = array.astype(np.float32)
        elif array.dtype.kind in "biu":
            array = array.astype(np.int64)
        self._hash.update(array.tobytes())

    def add_rounded_array(self, array: np.ndarray) -> None:
        """For floats that JAX may have computed, whose rounding differs by version and device."""
        values = array.astype(np.float64).ravel()
        is_finite = np.isfinite(values)
        self.add_text(str(array.shape))
        self.add_array(values[~is_finite].astype(str))
        # Unequal weights show where each value stands. arcsinh keeps a large value's error small.
        places = np.arange(self._count, self._count + len(values))
        weights = 0.5 + (places * np.sqrt(2)) % 1
        self._sum += float(weights @ np.arcsinh(np.where(is_finite, values, 0.0)))
        self._count += len(values)

    def entry(self) -> Any:
        digest = self._hash.hexdigest()[:16]
        if self._count == 0:
            return digest
        return {"digest": digest, "sum": self._sum, "count": self._count}

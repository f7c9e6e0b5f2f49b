"""Values that are not numpy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidArgument

Array = NDArray[Any]


def as_array(value: Any, dtype: np.dtype[Any], name: str) -> Array:
    """Plain numbers take the tensor's type. Anything with a type of its own keeps it."""
    try:
        if hasattr(value, "__dlpack__"):
            return np.from_dlpack(value)
        array = np.asarray(value)
        if hasattr(value, "dtype") or not isinstance(value, list | tuple | int | float):
            return array
        if array.dtype.kind in "biuf":
            converted = array.astype(dtype)
            if dtype.kind == "f" or np.array_equal(converted, array):
                return converted
        return array
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"tensor {name!r} is not an array: {error}") from error

"""Names for the numpy array types that cross module borders."""

from typing import Any

import numpy as np

I32 = np.ndarray[Any, np.dtype[np.int32]]
F64 = np.ndarray[Any, np.dtype[np.float64]]
U8 = np.ndarray[Any, np.dtype[np.uint8]]
U16 = np.ndarray[Any, np.dtype[np.uint16]]
U32 = np.ndarray[Any, np.dtype[np.uint32]]
U64 = np.ndarray[Any, np.dtype[np.uint64]]
I64 = np.ndarray[Any, np.dtype[np.int64]]
Bools = np.ndarray[Any, np.dtype[np.bool_]]
Rows = np.ndarray[Any, np.dtype[np.void]]
"""An array with a structured dtype."""

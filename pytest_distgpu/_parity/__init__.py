"""Checks that a data-parallel wrapper trains as one process would.

The *reference* is a plain copy of the model, which sees whole batches. The *wrapped* model is what
`parallelize` returns, and sees this rank's *slice* of each batch. A *step* is one optimizer step.
"""

from .api import assert_parity
from .report import ParityError

__all__ = ["ParityError", "assert_parity"]

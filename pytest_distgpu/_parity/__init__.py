"""The assertions that run inside ranks: parity with one process, replicas, and split data.

The words used in this package:

- The *reference* is a plain copy of the model, which trains on whole batches.
- The *wrapped* model is what `parallelize` returns. It trains on this rank's *slice* of a batch.
  Ranks that share one copy of the model, as in tensor parallelism, get the same slice.
- A *shard* is what a rank holds of one parameter or gradient, which may be all of it.
- The *layout* says which elements of the reference's parameters a rank's own tensors hold.
- A *step* is one optimizer step.
"""

from .api import assert_parity
from .partitioned import assert_partitioned
from .replicated import assert_replicated
from .report import ParityError

__all__ = ["ParityError", "assert_parity", "assert_partitioned", "assert_replicated"]

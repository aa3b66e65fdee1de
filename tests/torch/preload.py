"""What the fork server imports, so that no test's process has to."""

import gc

import test_pytorch_collectives  # noqa: F401
import test_pytorch_suites  # noqa: F401
import torch._dynamo  # noqa: F401

# Or each process would copy the whole heap, by collecting it.
gc.freeze()

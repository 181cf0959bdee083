"""Settings for the whole run."""

import gc

# PyTorch and transformers bring millions of objects that never die. At the usual threshold of 700 allocations, walking
# them again and again is an eighth of a short run.
gc.set_threshold(100_000)

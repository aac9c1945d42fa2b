"""Lightning with a worker for each core but one, as its own warning advises."""

import os
from functools import partial

from benchmarks.image_contenders import lightning

fit = partial(lightning.fit, workers=(os.cpu_count() or 2) - 1)

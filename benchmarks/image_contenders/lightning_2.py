"""Lightning with two workers."""

from functools import partial

from benchmarks.image_contenders import lightning

fit = partial(lightning.fit, workers=2)

"""Lightning with one worker."""

from functools import partial

from benchmarks.image_contenders import lightning

fit = partial(lightning.fit, workers=1)

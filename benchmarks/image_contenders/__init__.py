"""The contenders on images, each a module with a `fit(job)` as in `contenders`."""

"""scikit-learn estimators that train with `stoker.Trainer`."""

from stoker.errors import needs_extra

with needs_extra("sklearn", "stoker.sklearn"):
    import sklearn  # noqa: F401

from stoker.sklearn.estimators import Classifier, Regressor

__all__ = ["Classifier", "Regressor"]

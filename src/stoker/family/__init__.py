"""The names that a task family may use, in modules by what they cost to import.

The built-in families keep to these, to `stoker.io` and to `stoker.errors`.
"""

from stoker.tasks.registry import Option

__all__ = ["Option"]

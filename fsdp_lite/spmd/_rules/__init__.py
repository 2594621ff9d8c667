"""The built-in rules. Importing a module registers them."""

from . import attention, elementwise, layers, products, reductions, slicing, views

__all__ = ["attention", "elementwise", "layers", "products", "reductions", "slicing", "views"]

"""The built-in rules. Importing a module registers them."""

from . import elementwise, layers, products, reductions, slicing, views

__all__ = ["elementwise", "layers", "products", "reductions", "slicing", "views"]

"""The expression language: parsing, stable primitives, derivatives, links and domains."""

from lossmith.algebra import series  # noqa: F401  (it adds its primitives before the language is listed)

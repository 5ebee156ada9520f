"""The expression language: parsing, stable primitives, derivatives, links and domains."""

from lossmith.algebra import masses, series  # noqa: F401  (they add their primitives before the language is listed)

"""The expression language: parsing, stable primitives, derivatives, links and domains."""

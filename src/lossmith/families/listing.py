"""The catalogue as a table, for the command and for the manual."""

from __future__ import annotations

from typing import Any

from lossmith.families.derivation.to_loss import derive
from lossmith.families.family import Family, Parameter
from lossmith.families.registry import aliases_of, registered_families

MODIFIERS_NOTE = (
    "Put zero_inflated_ or hurdle_ before the name of any family for counts, positive amounts or proportions. "
    "Any family for one number, other than an angle, can be censored or truncated."
)


def catalogue_rows() -> list[dict[str, Any]]:
    """For each registered family: its name, aliases, support, parameters, implied loss and use."""
    return [
        {
            "name": family.name,
            "aliases": aliases_of(family),
            "support": family.domain.words,
            "parameters": _parameters(family),
            "loss": derive(family).name.replace(f"{family.name} negative", "negative"),
            "use": family.about,
        }
        for family in registered_families()
    ]


def markdown_table() -> str:
    lines = ["| Family | Response | Parameters (link) | Loss for mu | When to use it |", "| --- " * 5 + "|"]
    for row in catalogue_rows():
        names = ", ".join(f"`{name}`" for name in (row["name"], *row["aliases"]))
        lines.append(f"| {names} | {row['support']} | {row['parameters']} | {row['loss']} | {row['use']} |")
    return "\n".join(lines)


def _parameters(family: Family) -> str:
    def described(parameter: Parameter) -> str:
        # A family with a parameter per class or per response lists it once.
        name = parameter.name.partition("[")[0]
        return f"{name} ({parameter.link if parameter.held is None else f'held at {parameter.held:g}'})"

    return ", ".join(dict.fromkeys(map(described, family.parameters)))

"""A numbered argument in words and equations, for a terminal, LaTeX, Markdown or a web page."""

from __future__ import annotations

import html
import re
import textwrap
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import sympy

from lossmith.algebra.notation import Latex, MathML, Notation, Text, printable

_WIDTH = 100
_LATEX_WORDS = {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "<": r"\textless{}", ">": r"\textgreater{}"}


@dataclass(frozen=True)
class Step:
    """`expression` is what the step arrives at for one row. `equations` are the (left, right) pairs shown."""

    title: str
    words: str
    expression: sympy.Expr
    equations: tuple[tuple[sympy.Expr, sympy.Expr], ...]


def _latex_words(text: str) -> str:
    return "".join(f"\\{c}" if c in "{}$%&#_" else _LATEX_WORDS.get(c, c) for c in printable(text))


def _markdown_words(text: str) -> str:
    return re.sub(r"([\\`*_\[\]$|~#])", r"\\\1", html.escape(printable(text), quote=False))


class Explanation:
    """Subclasses give a `title`, the `steps`, and the symbols that differ from row to row."""

    @property
    def title(self) -> str:
        raise NotImplementedError

    @property
    def steps(self) -> tuple[Step, ...]:
        raise NotImplementedError

    @property
    def _by_row(self) -> Collection[sympy.Symbol]:
        return ()

    def _written(self, notation: type[Notation]) -> Iterator[tuple[int, Step, list[str]]]:
        writer = notation(self._by_row)
        for number, step in enumerate(self.steps, 1):
            yield number, step, [writer.equation(*sides) for sides in step.equations]

    def __str__(self) -> str:
        def wrapped(text: str, first: int, rest: int) -> str:
            indents = {"initial_indent": " " * first, "subsequent_indent": " " * rest}
            return textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False, **indents)  # type: ignore[arg-type]

        blocks = (
            "\n".join(
                [wrapped(printable(f"{k}. {step.title}. {step.words}"), 0, 3), *(wrapped(e, 5, 9) for e in shown)]
            )
            for k, step, shown in self._written(Text)
        )
        return "\n\n".join([printable(self.title), *blocks])

    __repr__ = __str__

    def latex(self) -> str:
        """A numbered list for a document that uses amsmath."""
        items = (
            "\n".join([rf"\item \textbf{{{step.title}.}} {_latex_words(step.words)}", *(rf"\[ {e} \]" for e in shown)])
            for _, step, shown in self._written(Latex)
        )
        return "\n".join([r"\begin{enumerate}", *items, r"\end{enumerate}"])

    def markdown(self) -> str:
        blocks = (
            "\n\n".join([f"**{k}. {step.title}.** {_markdown_words(step.words)}", *(f"$$\n{e}\n$$" for e in shown)])
            for k, step, shown in self._written(Latex)
        )
        return "\n\n".join([f"### {_markdown_words(self.title)}", *blocks])

    def html(self) -> str:
        """A numbered list with MathML, which browsers typeset with no script or network."""
        display = '<div style="overflow-x:auto;padding:0.4em 0"><math display="block">{}</math></div>'
        items = (
            f"<li><b>{step.title}.</b> {html.escape(printable(step.words))}{''.join(map(display.format, shown))}</li>"
            for _, step, shown in self._written(MathML)
        )
        return f'<ol class="derivation">{"".join(items)}</ol>'

    def _repr_markdown_(self) -> str:
        return self.markdown()

    def as_dict(self) -> dict[str, Any]:
        """The title and steps as text, ready for JSON."""
        pairs = zip(self._written(Text), self._written(Latex), strict=True)
        steps = [{"title": s.title, "words": s.words, "text": text, "latex": tex} for (_, s, text), (*_, tex) in pairs]
        return {"title": self.title, "steps": steps}

"""A loss as source that needs only NumPy, PyTorch or JAX. Only our own words are written, never a user's."""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence

import sympy

from lossmith.algebra import graph
from lossmith.algebra.emit import evaluate_graphs
from lossmith.algebra.formula import NATIVE, rebuilt
from lossmith.algebra.graph import Node, Primitive
from lossmith.algebra.notation import GREEK
from lossmith.algebra.symbolic import lower
from lossmith.errors import InputError, unknown
from lossmith.families.family import Family
from lossmith.families.likelihood import Likelihood

_OWN_WORDS = {
    *(set(GREEK) - {"lambda"}),
    *"abcdefghijklmnopqrsuvwxyz",
    *["loc", "scale", "shape", "rate", "weight", "quantile", "trials", "event", "upper"],
    *(f"{verb}_{side}" for verb in ("censor", "truncate") for side in ("below", "above")),
}
_ALIASES = {"jax.numpy.": "jnp.", "numpy.": "np."}
_IMPORTS = {
    "functools.": "import functools",
    "math.": "import math",
    "jax.": "import jax",
    "jnp.": "import jax.numpy as jnp",
    "np.": "import numpy as np",
    "scipy.special.": "import scipy.special",
    "torch.": "import torch",
}
_NORMAL = {"normal_cdf": "ndtr", "log_normal_cdf": "log_ndtr"}
_SPECIAL_MODULE = {"numpy": "scipy.special", "torch": "torch.special", "jax": "jax.scipy.special"}
# How tightly each operator binds, as in Python. A name or a call binds at `_ATOM`.
_BINDING = {"<": 0, "<=": 0, "==": 0, "!=": 0, "|": 1, "&": 2, "+": 3, "-": 3, "*": 4, "/": 4, "negative": 5}
_ATOM = 7
_LONGEST_PART = 70

_frozen = Primitive("frozen", 1, None, None, {}, None)


def standalone_source(family: Family, loss: sympy.Expr, estimate: Sequence[str], library: str) -> str:
    """A function `loss` of the data, the estimated parameters on their link scales, and the other parameters."""
    library = {"pytorch": "torch"}.get(str(library).lower(), str(library).lower())
    if library not in NATIVE:
        raise unknown("library", library, NATIVE)
    links = tuple(p.link if p.name in estimate else "identity" for p in family.parameters)
    likelihood = Likelihood(family, links, tuple(p.name not in estimate for p in family.parameters))
    output = lower(likelihood.composed(loss))
    used, parts = set(graph.in_order([output])), zip(family.parameters, links, likelihood.predictors, strict=True)
    named = [(graph.variable(eta), p.name, "" if link == "identity" else f"{link}_") for p, link, eta in parts]
    free = [named[k] for k in likelihood.free]
    others = [*((graph.variable(k.symbol), k.name, "") for k in family.known), *(n for n in named if n not in free)]
    responses = [(graph.variable(y), y.name, "") for y in family.responses]
    arguments = _argument_names([*responses, *free, *(other for other in others if other[0] in used)])
    writer = _Writer(library)
    about = "The loss of each row, less constants."
    if any(prefix for *_, prefix in free):
        about += " A parameter named after a link is taken on that scale."
    main = writer.function("loss", arguments, output, [node for node, *_ in free], about)
    body = "\n\n\n".join([main, *writer.helpers.values()])
    for module, alias in _ALIASES.items():
        body = body.replace(module, alias)
    imports = (line for prefix, line in _IMPORTS.items() if re.search(rf"(?<![\w.]){re.escape(prefix)}", body))
    return "\n\n\n".join(filter(None, ["\n".join(imports), body])) + "\n"


def _argument_names(arguments: Sequence[tuple[Node, str, str]]) -> dict[Node, str]:
    names: dict[Node, str] = {}
    stems = [re.match("[a-z_]*", name)[0] for _, name, _ in arguments]  # type: ignore[index]
    stems = [stem if stem in _OWN_WORDS else "parameter" for stem in stems]
    for k, ((node, _, prefix), stem) in enumerate(zip(arguments, stems, strict=True)):
        names[node] = prefix + stem + (str(stems[: k + 1].count(stem)) if stems.count(stem) > 1 else "")
    return names


def _inputs_of(node: Node) -> set[Node]:
    return {part for part in graph.in_order([node]) if part.op == "input"}


def _folded(node: Node) -> Node | None:
    computable = node.op in ("call", "+", "-", "*", "/") and all(arg.op == "constant" for arg in node.args)
    return graph.constant(float(evaluate_graphs((node,), {})[0])) if computable else None


def _gated(varying: Collection[Node], choice: Node) -> Node | None:
    """A `where` whose branches pass no gradient in the rows that they do not serve, where it may be NaN."""
    if choice.op != "where":
        return None
    test, *branches = choice.args
    for k, branch in enumerate(branches):
        if any(part.op in ("call", "/") and _inputs_of(part) & set(varying) for part in graph.in_order([branch])):
            gates = {x: graph.where(test, *[x, _frozen(x)][:: 1 - 2 * k]) for x in varying}
            branches[k] = rebuilt([branch], gates.get)[0]
    return graph.where(test, *branches)


class _Writer:
    """Writes functions, and gathers the helpers that they call."""

    def __init__(self, library: str) -> None:
        self.library, self.helpers = library, dict[str, str]()
        self.native = NATIVE[library] | {name: f"{_SPECIAL_MODULE[library]}.{own}" for name, own in _NORMAL.items()}
        self.module = self.native["exp"].removesuffix(".exp")

    def function(self, name: str, arguments: Mapping[Node, str], output: Node, varying: list[Node], about: str) -> str:
        output = rebuilt([output], _folded)[0]
        if self.library != "numpy":
            output = rebuilt([output], functools.partial(_gated, varying))[0]
        like, lines = arguments[varying[0]], [f'"""{about}"""'] if about else []
        if self.library == "torch":
            fixed = (text for node, text in arguments.items() if node not in varying)
            lines += [f"{x} = torch.as_tensor({x}, dtype={like}.dtype, device={like}.device)" for x in fixed]
        order = list(graph.in_order([output]))
        uses = collections.Counter(arg for node in order for arg in dict.fromkeys(node.args))
        written, temporaries = {node: (text, _ATOM) for node, text in arguments.items()}, 0
        for node in order:
            if node not in written:
                written[node] = text, _ = self.expression(node, [written[arg] for arg in node.args], like)
                if node.args and node is not output and (uses[node] > 1 or len(text) > _LONGEST_PART):
                    temporaries += 1
                    lines.append(f"t{temporaries} = {text}")
                    written[node] = f"t{temporaries}", _ATOM
        return "\n    ".join([f"def {name}({', '.join(arguments.values())}):", *lines, f"return {written[output][0]}"])

    def expression(self, node: Node, args: list[tuple[str, int]], like: str) -> tuple[str, int]:
        def bound(k: int, binding: int) -> str:
            return args[k][0] if args[k][1] >= binding else f"({args[k][0]})"

        if node.op == "constant":
            value = node.label
            size = "math.nan" if math.isnan(value) else "math.inf" if math.isinf(value) else repr(abs(value))
            return (f"-{size}", _BINDING["negative"]) if value < 0 else (size, _ATOM)
        if node.op == "negative":
            return f"-{bound(0, _BINDING['*'])}", _BINDING["*"] if args[0][1] == _BINDING["*"] else _BINDING[node.op]
        if node.op == "*" and node.args[0] is node.args[1]:
            return f"{bound(0, _ATOM)} ** 2", _ATOM - 1
        if node.op == "+" and node.args[1].op == "constant" and node.args[1].label < 0:
            return f"{bound(0, _BINDING['-'])} - {args[1][0][1:]}", _BINDING["-"]
        if node.op in _BINDING:
            binding = _BINDING[node.op]
            return f"{bound(0, binding)} {node.op} {bound(1, binding + 1)}", binding
        texts = [text for text, _ in args]
        needs_tensors = node.op == "call" or all(arg.op == "constant" for arg in node.args[1:])
        if self.library == "torch" and needs_tensors:
            texts = [
                f"{like}.new_tensor({t})" if a.op == "constant" else t for a, t in zip(node.args, texts, strict=True)
            ]
        return self.call(node, texts, like), _ATOM

    def call(self, node: Node, texts: list[str], like: str) -> str:
        name = node.label.name if node.op == "call" else node.op
        if name == "frozen":
            return f"{texts[0]}.detach()" if self.library == "torch" else f"jax.lax.stop_gradient({texts[0]})"
        if name == "softplus":
            name, texts = "logsumexp", [*texts, f"{like}.new_zeros(())" if self.library == "torch" else "0.0"]
        if name == "logsumexp":
            pair, terms = f"{self.module}.logaddexp", ", ".join(texts)
            return f"{pair}({terms})" if len(texts) == 2 else f"functools.reduce({pair}, [{terms}])"
        if name in self.native:
            return f"{self.native[name]}({', '.join(texts)})"
        if not node.label.expansion:
            raise InputError(
                "This loss needs a series or integral that has no short stand-alone form. "
                "Use lossmith.nll, which takes NumPy, PyTorch and JAX arrays, or estimate fewer parameters."
            )
        name = f"_{name.lstrip('_')}"
        if name not in self.helpers:
            inputs = {graph.variable(k): "xuvw"[k] for k in range(len(texts))}
            self.helpers[name] = self.function(name, inputs, node.label.expansion(*inputs), list(inputs), "")
        return f"{name}({', '.join(texts)})"

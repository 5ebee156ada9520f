"""`lossmith predict`."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import lossmith as ls
from lossmith.cli.options import File, ModelFile, Reading, items, number, option, require_outputs, switch
from lossmith.cli.output import AsJson, harmless, plain, show_json, tell

if TYPE_CHECKING:
    from lossmith.tables.reader import Reader
    from lossmith.tables.table import Table


@dataclass
class Predictions:
    quantiles: Annotated[list[str] | None, option("Output", "P,P", "Quantiles of the response: 0.05,0.95.")] = None
    interval: Annotated[
        float | None, option("Output", "LEVEL", "An interval for a new response, with the fit's uncertainty: 0.9.")
    ] = None
    parameters: Annotated[bool, switch("Output", "--parameters", "Each parameter of the family.")] = False
    membership: Annotated[
        bool, switch("Output", "--membership", "For a mixture, each component's probability given the response.")
    ] = False

    def columns(self, fitted: "ls.Fit", table: "Table") -> dict[str, Any]:
        distribution = fitted.distribution(table)
        if fitted.family.support == "classes":
            columns = _classes(fitted.classes or (), distribution.mean())
        else:
            columns = _by_response(fitted, _name_of_mean(fitted), distribution.mean())
        for text in items(self.quantiles):
            probability = number("--quantiles", text)
            columns |= _by_response(fitted, f"q{probability:.12g}", distribution.quantile(probability))
        if self.interval is not None:
            for name, values in zip(("lower", "upper"), fitted.interval(table, self.interval), strict=True):
                columns |= _by_response(fitted, name, values)
        if self.parameters:
            columns |= distribution.parameters
        if self.membership:
            columns |= {f"component_{k}": shares for k, shares in enumerate(fitted.membership(table).T, start=1)}
        return columns


def _name_of_mean(fitted: "ls.Fit") -> str:
    """The mean of a response with two labels is the probability of the second."""
    return "mean" if fitted.classes is None else f"p_{fitted.classes[-1]}"


def _classes(classes: tuple[object, ...], probabilities: Any) -> dict[str, Any]:
    import numpy as np
    import pyarrow as pa

    likeliest = pa.array(probabilities.argmax(axis=1), mask=np.isnan(probabilities[:, 0]))
    by_class = {f"p_{label}": values for label, values in zip(classes, probabilities.T, strict=True)}
    return {"class": pa.array(classes).take(likeliest)} | by_class


def _by_response(fitted: "ls.Fit", name: str, values: Any) -> dict[str, Any]:
    if values.ndim == 1:
        return {name: values}
    return {f"{name}_{label}": part for label, part in zip(fitted.model.inputs.labels, values.T, strict=True)}


def predict(
    model: ModelFile,
    file: File,
    *,
    output: Annotated[
        str | None, option("Output", "PATH", "A .csv, .tsv or .parquet file; else CSV is printed.", "--output", "-o")
    ] = None,
    predictions: Predictions,
    keep: Annotated[
        list[str] | None, option("Output", "COLUMNS", 'The columns to copy: all unless given, none for "".')
    ] = None,
    reading: Reading,
    as_json: AsJson = False,
) -> None:
    """Predict each row of a file from a saved model, in order. A row with a missing value gets empty predictions."""
    output = None if output == "-" else output
    require_outputs([output], model, file)
    from lossmith.model.reading import wanted_by
    from lossmith.tables.reader import PARQUET_SUFFIXES, Reader
    from lossmith.tables.writers import write_batches

    fitted = ls.load(model)
    reader = Reader(reading.source(file), wanted_by(fitted.model))
    kept = list(reader.columns) if keep is None else reader.names_like(items(keep))
    typed = Path(output).suffix.lower() in PARQUET_SUFFIXES if output else as_json
    batches = _batches(fitted, reader, predictions, kept, typed)
    if output is None:
        (_print_json if as_json else _print_csv)(batches)
        return
    rows = write_batches(batches, output)
    if as_json:
        show_json({"rows": rows, "output": output})
    else:
        tell("Done", f"wrote {rows:,} rows to {output}")


def _batches(fitted: "ls.Fit", reader: "Reader", wanted: Predictions, kept: list[str], typed: bool) -> Iterator[Any]:
    """Where the output is `typed`, the model's numeric columns are copied as numbers and not as the file's text."""
    import pyarrow as pa

    numeric = set(reader.wanted.numbers if typed else ())
    named = [name for name in reader.columns if name in reader.wanted.names]
    for cells, table in reader.batches(list(dict.fromkeys([*kept, *named]))):
        predicted = wanted.columns(fitted, table)
        columns = {name: cells[name] for name in kept}
        for name in set(kept).intersection(numeric):
            if pa.types.is_string(cells[name].type):
                columns[name] = pa.array(table.numbers(name).values, from_pandas=True)
        for name, values in predicted.items():
            while name in columns:
                name = f"predicted_{name}"
            columns[name] = values if isinstance(values, pa.Array) else pa.array(values, from_pandas=True)
        yield pa.table(columns)


def _print_csv(batches: Iterator[Any]) -> None:
    from lossmith.tables.writers import csv_text

    for text in csv_text(batches):
        if sys.stdout.isatty():
            sys.stdout.write(harmless(text.decode(), sys.stdout))
        else:
            sys.stdout.buffer.write(text)
    sys.stdout.flush()


def _print_json(batches: Iterator[Any]) -> None:
    mark = "["
    for batch in batches:
        for row in batch.to_pylist():
            sys.stdout.write(f"{mark}\n  {json.dumps(plain(row))}")
            mark = ","
    print("[]" if mark == "[" else "\n]")

"""`lossmith predict`."""

import json
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import lossmith as ls
from lossmith.cli.options import File, ModelFile, Reading, items, number, option, switch
from lossmith.cli.output import AsJson, harmless, plain, show_json, tell
from lossmith.errors import InputError
from lossmith.writing import require_apart


def predict(
    model: ModelFile,
    file: File,
    *,
    output: Annotated[
        str | None,
        option(
            "Output", "PATH", "A .csv, .tsv or .parquet file, or a new folder/. Else CSV is printed.", "--output", "-o"
        ),
    ] = None,
    quantiles: Annotated[list[str] | None, option("Output", "P,P", "Quantiles of the response: 0.05,0.95.")] = None,
    interval: Annotated[
        float | None, option("Output", "LEVEL", "An interval for a new response, with the fit's uncertainty: 0.9.")
    ] = None,
    parameters: Annotated[bool, switch("Output", "--parameters", "Each parameter of the family.")] = False,
    membership: Annotated[
        bool, switch("Output", "--membership", "For a mixture, each component's probability given the response.")
    ] = False,
    keep: Annotated[
        list[str] | None, option("Output", "COLUMNS", 'The columns to copy: all unless given, none for "".')
    ] = None,
    reading: Reading,
    as_json: AsJson = False,
) -> None:
    """Predict each row of a file from a saved model, in order. A row with a missing value gets empty predictions."""
    from lossmith.api.predicting import Predictions
    from lossmith.tables.large.pieces import pieces_of

    probabilities = tuple(number("--quantiles", text) for text in items(quantiles))
    kept = None if keep is None else tuple(items(keep))
    wanted = Predictions(ls.load(model).model, probabilities, interval, parameters, membership, kept, typed=as_json)
    if output is None or output == "-":
        if reading.scheduler:
            raise InputError("Dask's workers write a file each. Add a new folder for them, as in -o predictions/")
        (_print_json if as_json else _print_csv)(wanted.batches(pieces_of(reading.source(file))))
        return
    require_apart([output], [model])
    rows = wanted.write(reading.source(file), output)
    if as_json:
        show_json({"rows": rows, "output": output})
    else:
        tell("Done", f"wrote {rows:,} rows to {output}")


def _print_csv(batches: Iterator[Any]) -> None:
    from lossmith.tables.files.writers import csv_text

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

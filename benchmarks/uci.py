"""Held-out loss and coverage of networks and trees, with default settings, on the public UCI splits in ../shared."""

import argparse
import json
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import lossmith as ls

FOLDER = Path(__file__).resolve().parents[2] / "shared" / "reference" / "uci"


def ours(hypothesis):
    def run(train, test):
        scores = ls.fit("y ~ .", train, sigma="~ .", hypothesis=hypothesis, seed=0).evaluate(test)
        return scores.nll, scores.coverage

    return run


def ngboost(train, test):
    """Its paper's learning rate, with the number of trees chosen on a fifth of the training rows."""
    from ngboost import NGBRegressor

    X, y = train.drop(columns="y").to_numpy(), train.y.to_numpy()
    settings = {"learning_rate": 0.01, "verbose": False, "random_state": 0}
    trial = NGBRegressor(n_estimators=2000, early_stopping_rounds=50, validation_fraction=0.2, **settings).fit(X, y)
    model = NGBRegressor(n_estimators=trial.best_val_loss_itr + 1, **settings).fit(X, y)
    predicted, truth = model.pred_dist(test.drop(columns="y").to_numpy()), test.y.to_numpy()
    return -predicted.logpdf(truth).mean(), (np.abs(predicted.cdf(truth) - 0.5) <= 0.45).mean()


METHODS = {"mlp": ours(ls.MLP(ensemble=5)), "boosting": ours(ls.Boosting()), "ngboost": ngboost}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--data", nargs="+")
    parser.add_argument("--splits", type=int, default=5)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Data | Method | Test NLL | 90% coverage | CPU seconds a split |\n| --- | --- | --- | --- | --- |")
    for entry in json.loads((FOLDER / "uci.json").read_text()):
        table = pd.read_csv(FOLDER / entry["data"])
        for method in args.methods if entry["name"] in (args.data or [entry["name"]]) else ():
            start, splits = time.process_time(), entry["test_indices"][: args.splits]
            nll, coverage = np.mean([METHODS[method](table.drop(rows), table.iloc[rows]) for rows in splits], axis=0)
            seconds = (time.process_time() - start) / len(splits)
            print(f"| {entry['name']} | {method} | {nll:.2f} | {coverage:.1%} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()

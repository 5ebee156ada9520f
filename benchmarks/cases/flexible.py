"""Networks and trees. A fit of a network is compiled once for its shapes; one case pays for that in every run."""

import functools

import numpy as np
from harness import Entrant, Race, case, cells, correlated

import lossmith as ls

EPOCHS, BATCH, HIDDEN = 20, 256, (64, 64)


def curved(rows, spread):
    X, eta, random = correlated(rows + 20_000, 10)
    y = eta + np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2 + 0.5 * np.exp(spread * X[:, 3]) * random.normal(size=len(X))
    return X[:rows], y[:rows], X[rows:], y[rows:]


@case("flexible: boosting to NGBoost's held-out loss, 50k x 10", 10)
def boosting():
    X, y, new, truth = curved(50_000, spread=0.3)

    def ngboost():
        from ngboost import NGBRegressor

        # Ten times its default rate, which is what lets it get far in 300 rounds.
        return NGBRegressor(n_estimators=300, learning_rate=0.1, verbose=False, random_state=0).fit(X, y)

    ours = Entrant(
        lambda: ls.fit_arrays(X, y, sigma=X, hypothesis=ls.Boosting()), lambda fit: fit.evaluate(new, y=truth).nll
    )
    peer = Entrant(ngboost, lambda model: -model.pred_dist(new).logpdf(truth).mean())
    return Race(ours, {"NGBoost": peer}, same_optimum=False)


def squared_error(truth):
    return lambda predicted: float(np.mean((predicted - truth) ** 2))


def lightgbm_settings(rows):
    return {"objective": "l2", "min_data_in_leaf": int(np.clip(rows / 400, 2, 50)), "verbosity": -1}


@cells("flexible: boosting the mean, five folds with early stopping", (500, 20_000))
def boosted_mean(rows):
    X, y, new, truth = curved(rows, spread=0)
    score = squared_error(truth)

    def lightgbm():
        from lightgbm import Dataset, cv, early_stopping

        options = {"stratified": False, "return_cvbooster": True, "callbacks": [early_stopping(30, verbose=False)]}
        return cv(lightgbm_settings(rows), Dataset(X, y), 3_000, **options)["cvbooster"]

    ours = Entrant(lambda: ls.fit_arrays(X, y, sigma=0.5, hypothesis=ls.Boosting()), lambda f: score(f.predict(new)))
    peer = Entrant(lightgbm, lambda models: score(np.mean(models.predict(new), axis=0)))
    return Race(ours, {"LightGBM cv": peer}, tolerance=0.1, same_optimum=False)


@cells("flexible: predict from 100 trees")
def trees_predict(rows):
    import lightgbm

    X, y, new, truth = curved(5_000, spread=0)
    new, score = np.resize(new, (rows, 10)), squared_error(np.resize(truth, rows))
    fit = ls.fit_arrays(X, y, hypothesis=ls.Boosting(rounds=100, folds=1))
    booster = lightgbm.train(lightgbm_settings(len(y)), lightgbm.Dataset(X, y), 100)
    peers = {"LightGBM": Entrant(lambda: booster.predict(new), score)}
    return Race(Entrant(lambda: fit.predict(new), score), peers, tolerance=0.1, same_optimum=False)


def our_network(X, y):
    return ls.fit_arrays(X, y, hypothesis=ls.MLP(HIDDEN, epochs=EPOCHS, batch_size=BATCH, validation=0)).predict


# Both peers work in single precision, which is their fastest.
def scikit_learn(X, y):
    from sklearn.neural_network import MLPRegressor

    model = MLPRegressor(
        hidden_layer_sizes=HIDDEN, batch_size=BATCH, max_iter=EPOCHS, n_iter_no_change=EPOCHS, random_state=0
    )
    model.fit(np.float32(X), np.float32(y))
    return lambda rows: model.predict(np.float32(rows))


def pytorch(X, y):
    import torch
    from torch.nn import Linear, Sequential, SiLU

    torch.manual_seed(0)
    model = Sequential(Linear(10, HIDDEN[0]), SiLU(), Linear(*HIDDEN), SiLU(), Linear(HIDDEN[1], 1))
    optimiser = torch.optim.AdamW(model.parameters(), 0.005, fused=True)
    inputs, targets = torch.from_numpy(np.float32(X)), torch.from_numpy(np.float32(y))
    for _ in range(EPOCHS):
        order = torch.randperm(len(X))
        for rows, wanted in zip(inputs[order].split(BATCH), targets[order].split(BATCH), strict=True):
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(model(rows)[:, 0], wanted).backward()
            optimiser.step()
    return torch.no_grad()(lambda rows: model(torch.from_numpy(np.float32(rows)))[:, 0].numpy())


PEERS = {"scikit-learn": scikit_learn, "PyTorch, eager": pytorch}


@cells("flexible: MLP, 20 epochs, once compiled", (500, 20_000))
def network(rows, ours=our_network):
    X, y, new, truth = curved(rows, spread=0)

    def entrant(train):
        return Entrant(functools.partial(train, X, y), lambda predict: squared_error(truth)(predict(new)))

    return Race(entrant(ours), {name: entrant(peer) for name, peer in PEERS.items()}, 0.1, same_optimum=False)


@case("flexible: MLP, 200k x 10, 20 epochs, compiling included", 2)
def network_afresh():
    import jax

    return network(200_000, lambda X, y: jax.clear_caches() or our_network(X, y))


@cells("flexible: predict from an MLP")
def network_predict(rows):
    X, y, new, truth = curved(5_000, spread=0)
    new, score = np.resize(new, (rows, 10)), squared_error(np.resize(truth, rows))

    def entrant(train):
        return Entrant(functools.partial(train(X, y), new), score)

    return Race(entrant(our_network), {name: entrant(peer) for name, peer in PEERS.items()}, 0.1, same_optimum=False)

"""Networks and trees. Every run of ours compiles afresh, so that time is included."""

import numpy as np
from harness import Entrant, Race, case, correlated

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


@case("flexible: MLP, 200k x 10, 20 epochs", 2)
def network():
    X, y, new, truth = curved(200_000, spread=0)

    def score(predicted):
        return float(np.mean((predicted - truth) ** 2))

    def scikit_learn():
        from sklearn.neural_network import MLPRegressor

        model = MLPRegressor(
            hidden_layer_sizes=HIDDEN, batch_size=BATCH, max_iter=EPOCHS, n_iter_no_change=EPOCHS, random_state=0
        )
        return model.fit(np.float32(X), np.float32(y))

    def pytorch():
        import torch
        from torch.nn import Linear, Sequential, SiLU

        torch.manual_seed(0)
        model = Sequential(Linear(10, HIDDEN[0]), SiLU(), Linear(*HIDDEN), SiLU(), Linear(HIDDEN[1], 1))
        optimiser = torch.optim.AdamW(model.parameters(), 0.005, fused=True)
        inputs, targets = torch.from_numpy(np.float32(X)), torch.from_numpy(np.float32(y))
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(X)).split(BATCH):
                optimiser.zero_grad()
                torch.nn.functional.mse_loss(model(inputs[rows])[:, 0], targets[rows]).backward()
                optimiser.step()
        return lambda rows: model(torch.from_numpy(np.float32(rows)))[:, 0].detach().numpy()

    settings = ls.MLP(HIDDEN, epochs=EPOCHS, batch_size=BATCH, validation=0)
    ours = Entrant(lambda: ls.fit_arrays(X, y, hypothesis=settings), lambda fit: score(fit.predict(new)))
    peers = {
        "scikit-learn": Entrant(scikit_learn, lambda model: score(model.predict(np.float32(new)))),
        "PyTorch, eager": Entrant(pytorch, lambda predict: score(predict(new))),
    }
    return Race(ours, peers, same_optimum=False)

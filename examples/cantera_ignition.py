"""Fit a surrogate of hydrogen ignition to the adaptive time steps of Cantera's solver."""

import cantera as ct
import numpy as np
import pandas as pd

import botorch_opuq as opuq

space = {
    "temperature": opuq.Real(1000, 1300),
    "pressure": opuq.Real(5e4, 2e5, log=True),
    "equivalence_ratio": opuq.Real(0.5, 2.0, log=True),
    "nitrogen_ratio": opuq.Real(2.0, 6.0),
}
gas = ct.Solution("h2o2.yaml")
times = np.linspace(0, 1e-3, 501)


def simulate(parameters):
    gas.TP = parameters["temperature"], parameters["pressure"]
    oxidizer = {"O2": 1, "N2": parameters["nitrogen_ratio"]}
    gas.set_equivalence_ratio(parameters["equivalence_ratio"], "H2", oxidizer)
    reactor = ct.IdealGasConstPressureReactor(gas, clone=False)
    network = ct.ReactorNet([reactor])
    states = ct.SolutionArray(gas, 1, extra={"t": [0.0]})
    while network.time < times[-1]:
        network.step()
        states.append(reactor.phase.state, t=network.time)
    species = {name: opuq.Field(states(name).Y[:, 0], states.t) for name in ("OH", "H2O")}
    return {"temperature": opuq.Field(states.T, states.t), **species}


if __name__ == "__main__":
    campaign = opuq.Campaign(opuq.Learn(bounds=space), domain=opuq.Domain.grid(times))
    campaign.run(simulate, budget=64)
    test_input = pd.DataFrame([dict(zip(space, [1100, 101325, 1.0, 3.76], strict=True))])
    truth = simulate(test_input.iloc[0])["temperature"]
    mean, std = campaign.model.predict(test_input, at=times)
    error = mean["temperature"][0].numpy() - np.interp(times, truth.coordinates, truth.values)
    print(f"Mean error {abs(error).mean():.1f} K, mean σ {std['temperature'].mean():.1f} K")

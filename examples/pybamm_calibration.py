"""Calibrate six parameters of a battery in SI units. Many runs reach the cut-off voltage early."""

import os

import numpy as np

import botorch_opuq as opuq

os.environ["PYBAMM_DISABLE_TELEMETRY"] = "true"
import pybamm

space = {
    "Negative particle diffusivity [m2.s-1]": opuq.Real(1e-15, 3e-13, log=True),
    "Positive particle diffusivity [m2.s-1]": opuq.Real(3e-16, 1e-13, log=True),
    "Electrolyte diffusivity [m2.s-1]": opuq.Real(8e-11, 2e-9, log=True),
    "Electrolyte conductivity [S.m-1]": opuq.Real(0.1, 3.0, log=True),
    "Positive electrode conductivity [S.m-1]": opuq.Real(0.02, 2.0, log=True),
    "Negative electrode exchange-current density [A.m-2]": opuq.Real(0.05, 5.0, log=True),
}
cell = pybamm.ParameterValues("Chen2020")
cell.update(dict.fromkeys(space, "[input]"))
simulation = pybamm.Simulation(pybamm.lithium_ion.SPMe(), parameter_values=cell)
times = np.linspace(0, 3300, 111)


def simulate(parameters):
    solution = simulation.solve([0, times[-1]], inputs=parameters, t_interp=times)
    return opuq.Field(solution["Voltage [V]"].entries, solution.t)


true_parameters = dict(zip(space, [3.3e-14, 4e-15, 2.5e-10, 0.95, 0.18, 0.3], strict=True))
noise = np.random.default_rng(0).normal(0, 0.005, len(times))
measured = np.asarray(simulate(true_parameters).values) + noise
misfit = opuq.Misfit(measured, at=times)

if __name__ == "__main__":
    campaign = opuq.Campaign(opuq.Minimize(misfit, space), domain=opuq.Domain.grid(times))
    campaign.run(simulate, budget=50)
    print(campaign.to_dataframe()["status"].value_counts())
    print(campaign.best.parameters)
    print(f"RMSE {1000 * np.sqrt(campaign.best.value / len(times)):.2f} mV, with 5 mV of noise")

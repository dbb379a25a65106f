"""Shape the hole in a plate for the least area under a stress limit. Every run has a new mesh."""

import numpy as np
import skfem
from scipy.interpolate import CubicSpline
from scipy.spatial import Delaunay
from skfem.helpers import ddot, sym_grad, trace
from skfem.models.elasticity import linear_elasticity, linear_stress

import botorch_opuq as opuq

space = {f"radius_{degrees}": opuq.Real(0.25, 0.65) for degrees in (0, 22, 45, 68, 90)}  # in m
stress_limit = opuq.Maximum(channel="stress") <= 350  # in MPa
LAME = (69e3, 81e3)  # Steel in plane stress, in MPa.


def build_mesh(radii, spacing=0.05):
    radius = CubicSpline(np.linspace(0, np.pi / 2, 5), radii, bc_type="clamped")
    angles = np.linspace(0, np.pi / 2, round(2 * np.mean(radii) / spacing) + 4)
    grid = np.mgrid[0 : 1 + spacing / 2 : spacing, 0 : 1 + spacing / 2 : spacing].reshape(2, -1)
    grid = grid[:, np.hypot(*grid) > radius(np.arctan2(*grid[::-1])) + spacing / 2]
    nodes = np.hstack([radius(angles) * [np.cos(angles), np.sin(angles)], grid]).round(12)
    triangles = Delaunay(nodes.T).simplices.T
    x, y = nodes[:, triangles].mean(1)
    return skfem.MeshTri(nodes, triangles[:, np.hypot(x, y) > radius(np.arctan2(y, x))].copy())


def simulate(parameters):
    mesh = build_mesh([parameters[name] for name in space])  # A quarter of the plate.
    basis = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementTriP2()))
    edges = basis.boundary(lambda x: x.max(0) > 0.999)
    load = skfem.LinearForm(lambda v, w: 100 * w.n[0] * v[0] + 60 * w.n[1] * v[1]).assemble(edges)
    fixed = [basis.get_dofs(lambda x, i=i: x[i] == 0).all(f"u^{i + 1}") for i in (0, 1)]
    stiffness = linear_elasticity(*LAME).assemble(basis)
    displacement = skfem.solve(*skfem.condense(stiffness, load, D=np.concatenate(fixed)))
    stress = linear_stress(*LAME)(sym_grad(basis.interpolate(displacement)))
    von_mises = np.sqrt(1.5 * ddot(stress, stress) - 0.5 * trace(stress) ** 2)
    nodal_stress = basis.with_element(skfem.ElementTriP1()).project(von_mises)
    return {"stress": opuq.Field(nodal_stress, mesh.p.T), "area": basis.dx.sum()}


if __name__ == "__main__":
    campaign = opuq.Campaign(opuq.Minimize(opuq.Output("area"), space), constraints=[stress_limit])
    campaign.run(simulate, budget=40)
    print(campaign.best.parameters, campaign.best.value)

"""Node sets of regions, surfaces and curves whose measures are known in closed form."""

import numpy as np


def build_lattice(cell_count, dim=2):
    """Return the nodes of the unit cube, displaced at random along its faces and inside it."""
    axis = np.linspace(0, 1, cell_count + 1)
    nodes = np.stack(np.meshgrid(*[axis] * dim), -1).reshape(-1, dim)
    offsets = np.random.default_rng(cell_count).uniform(-0.25, 0.25, nodes.shape) / cell_count
    return nodes + offsets * ((nodes > 0) & (nodes < 1))


def build_circle(node_count):
    angles = (np.arange(node_count) + 0.3) * 2 * np.pi / node_count
    return np.c_[np.cos(angles), np.sin(angles)]


def build_sphere(node_count):
    heights = 1 - (2 * np.arange(node_count) + 1) / node_count
    rings = np.sqrt(1 - heights**2) * np.exp(1j * np.pi * (1 + 5**0.5) * np.arange(node_count))
    return np.c_[rings.real, rings.imag, heights]


def build_holed_cube(cell_count, center=(0.5, 0.5), radius=0.2):
    """Return the nodes of the unit square or cube without a ball."""
    nodes = build_lattice(cell_count, len(center))
    nodes = nodes[np.linalg.norm(nodes - center, axis=1) > radius + 0.5 / cell_count]
    size = radius * cell_count
    hole = build_circle(round(7 * size)) if len(center) == 2 else build_sphere(round(14 * size**2))
    return np.r_[nodes, center + radius * hole]


def build_l_shape(cell_count, width=0.5):
    """Return the nodes of the unit square without the part where `x > width` and `y > 0.5`."""
    axis = np.linspace(0, 1, 2 * cell_count + 1)
    nodes = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    nodes = nodes[(nodes < 0.5 + 1e-9).any(1)]
    return np.c_[np.interp(nodes[:, 0], [0, 0.5, 1], [0, width, 1]), nodes[:, 1]]

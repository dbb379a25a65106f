"""Generation strategies, and the registrations that let Ax store them."""

from __future__ import annotations

from typing import TypedDict, Unpack, cast

from ax.adapter.registry import GeneratorRegistryBase, Generators, GeneratorSetup
from ax.adapter.transforms.choice_encode import ChoiceToNumericChoice
from ax.adapter.transforms.derelativize import Derelativize
from ax.adapter.transforms.log import Log
from ax.adapter.transforms.remove_fixed import RemoveFixed
from ax.adapter.transforms.standardize_y import StandardizeY
from ax.api.utils.generation_strategy_dispatch import choose_generation_strategy
from ax.api.utils.structs import GenerationStrategyDispatchStruct
from ax.core.observation import ObservationFeatures
from ax.generation_strategy.center_generation_node import CenterGenerationNode
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.generation_strategy.generator_spec import GeneratorSpec
from ax.generation_strategy.transition_criterion import MaxTrialsAwaitingData
from ax.generators.random.sobol import SobolGenerator
from ax.generators.torch.botorch_modular.surrogate import ModelConfig as AxModelConfig
from ax.storage.botorch_modular_registry import register_model
from ax.storage.json_store.encoders import pausing_criterion_to_dict
from ax.storage.json_store.registry import CORE_DECODER_REGISTRY, CORE_ENCODER_REGISTRY

from botorch_opuq.ax.adapter import FieldAdapter
from botorch_opuq.ax.design import DesignAdapter, MaxInformativeTrials
from botorch_opuq.ax.generator import FieldGenerator
from botorch_opuq.ax.internals import replace_generator_spec
from botorch_opuq.ax.search_space import ExperimentSpace
from botorch_opuq.models.deeponet import NLLDeepONet

# The name of the Modular BoTorch node in the strategies that Ax chooses.
_MODEL_NODE_NAME = "MBM"


class FieldGenerators(GeneratorRegistryBase):
    """The registry entries of `FieldGenerator` and of the initial design.

    Ax stores the name of this class, and the names and values of its members. Do not rename them.
    """

    FIELD = "Field"
    DESIGN = "Design"

    @property
    def GENERATOR_KEY_TO_GENERATOR_SETUP(self) -> dict[str, GeneratorSetup]:
        # Ax's other metric transforms are nonlinear, whereas `MetricModel` applies an affine map.
        transforms = [RemoveFixed, ChoiceToNumericChoice, Log, Derelativize, StandardizeY]
        return {
            "Field": GeneratorSetup(FieldAdapter, FieldGenerator, transforms),
            "Design": GeneratorSetup(DesignAdapter, SobolGenerator, []),
        }


CORE_DECODER_REGISTRY["FieldGenerators"] = FieldGenerators
CORE_DECODER_REGISTRY["MaxInformativeTrials"] = MaxInformativeTrials
CORE_ENCODER_REGISTRY[MaxInformativeTrials] = pausing_criterion_to_dict
# Experiments that use `scalar_strategy` store the name of this class.
register_model(NLLDeepONet)


class StrategyOptions(TypedDict, total=False):
    """The keyword arguments of `Client.configure_generation_strategy`, except `method`."""

    initialization_budget: int | None
    initialization_random_seed: int | None
    initialize_with_center: bool
    use_existing_trials_for_initialization: bool
    min_observed_initialization_trials: int | None
    allow_exceeding_initialization_budget: bool
    torch_device: str | None
    simplify_parameter_changes: bool


def build_field_strategy(
    strategy: GenerationStrategy, space: ExperimentSpace
) -> GenerationStrategy:
    """Replace the GP of a strategy that Ax chose, and drop its center trial if that is invalid.

    Args:
        strategy: The strategy, which has generated no trial.
        space: The search space.
    """
    nodes = [node for node in strategy.nodes_by_name.values() if _is_valid_node(node, space)]
    node = strategy.nodes_by_name.get(_MODEL_NODE_NAME)
    if node is not None:
        gp_kwargs = node.generator_specs[0].generator_kwargs
        adapter_kwargs = {name: gp_kwargs[name] for name in ("torch_device", "transform_configs")}
        replace_generator_spec(node, GeneratorSpec(FieldGenerators.FIELD, adapter_kwargs))
    return GenerationStrategy(nodes=nodes, name=strategy.name)


def install_initial_design(strategy: GenerationStrategy, space: ExperimentSpace) -> None:
    """Replace the Sobol generators of a chosen, loaded or user-defined strategy with the design.

    Args:
        strategy: The strategy, which is modified in place.
        space: The search space.

    Raises:
        ValueError: If a node would ignore the parameter constraints that are callables.
    """
    has_callables = len(space.parameter_constraints) > len(space.ax_space.parameter_constraints)
    for node in strategy.nodes_by_name.values():
        generators = [spec.generator_enum for spec in node.generator_specs]
        if generators == [Generators.SOBOL]:
            seed = node.generator_specs[0].generator_kwargs.get("seed")
            replace_generator_spec(node, GeneratorSpec(FieldGenerators.DESIGN, {"seed": seed}))
            cast(list, node.pausing_criteria)[:] = [
                MaxInformativeTrials(
                    item.threshold, use_all_trials_in_exp=item.use_all_trials_in_exp
                )
                if isinstance(item, MaxTrialsAwaitingData)
                else item
                for item in node.pausing_criteria
            ]
        elif has_callables and not all(isinstance(item, FieldGenerators) for item in generators):
            raise ValueError(
                "Expected only generators that support callables in parameter_constraints, got "
                f"{generators} in the node {node.name!r}. Use configure_generation_strategy."
            )


def _is_valid_node(node: object, space: ExperimentSpace) -> bool:
    if not isinstance(node, CenterGenerationNode):
        return True
    node.search_space = space.ax_space
    center = node.compute_center_params()
    if center is None:
        return False
    return bool(space.contains(space.parse_points([ObservationFeatures(center)])))


def scalar_strategy(**options: Unpack[StrategyOptions]) -> GenerationStrategy:
    """Build Ax's default generation strategy, with `NLLDeepONet` instead of the GP.

    Args:
        options: The arguments of `Client.configure_generation_strategy`, except `method`.

    Returns:
        A strategy for `set_generation_strategy` of an Ax `Client` with scalar metrics.
    """
    config = AxModelConfig(NLLDeepONet, input_transform_classes=None, name="NLLDeepONet")
    struct = GenerationStrategyDispatchStruct(method="custom", **options)
    strategy = choose_generation_strategy(struct, config)
    # By default Ax cross-validates without refitting, which would leak the test data into a fold.
    generator_spec = strategy.nodes_by_name[_MODEL_NODE_NAME].generator_specs[0]
    generator_spec.generator_kwargs.update(refit_on_cv=True, warm_start_refit=False)
    return strategy

"""The input and output layouts of an operator."""

from dataclasses import dataclass

from botorch_opuq.fields.layout import Layout


@dataclass(frozen=True)
class OperatorLayouts:
    """The layouts that a network maps between.

    Attributes:
        inputs: The layout of the network's input, after any `input_map`.
        outputs: The layout of the output field.
        inputs_are_functions: Whether the inputs are discretised functions, which are scaled per
            channel, rather than parameters, which are scaled individually.
        output_blocks: A refinement of the output channels for scaling, or None.
    """

    inputs: Layout
    outputs: Layout
    inputs_are_functions: bool
    output_blocks: tuple[int, ...] | None = None

    @property
    def input_channel_count(self) -> int | None:
        """The number of input channels, or None if the inputs are parameters."""
        return self.inputs.channel_count if self.inputs_are_functions else None

    @property
    def scale_block_sizes(self) -> tuple[int, ...]:
        """The sizes of the blocks of output values that a fit scales separately."""
        return self.output_blocks or self.outputs.channel_sizes

"""Command-line option types that several benchmarks share."""

import argparse
from collections.abc import Callable, Iterable


def build_integer_parser(minimum: int) -> Callable[[str], int]:
    """Build an argument type for integers of at least `minimum`."""

    def parse_integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected at least {minimum}, got {text}")
        return int(text)

    return parse_integer


def parse_fraction(text: str) -> float:
    """Parse `text` as a number in (0, 1]."""
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a number in (0, 1], got {text}")
    return float(text)


def add_choices(
    parser: argparse.ArgumentParser,
    flag: str,
    choices: Iterable[str],
    default: Iterable[str] | None = None,
) -> None:
    """Add an option that takes one or more `choices`; all of them by default."""
    names = list(choices)
    default_names = names if default is None else list(default)
    parser.add_argument(flag, nargs="+", choices=names, default=default_names, help="one or more")

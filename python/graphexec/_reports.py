"""What a session can tell: its ports and metadata, its plan, and the result of a check."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as the model declares it."""

    name: str
    type: str
    """Such as "tensor(float)"."""
    shape: list[int | str | None]
    """An open size is its name, or None. An open rank is empty, like a scalar's."""


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    domain: str
    description: str
    graph_name: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Placement:
    name: str
    op: str
    backend: str
    """"folded" for a node that no longer runs."""
    declined: dict[str, str]
    """The reason of each backend that was asked before."""
    is_fallback: bool


@dataclass(frozen=True)
class Plan:
    nodes: list[Placement]
    """One for each node of the file, in the file's order."""
    launches: int
    stages: int
    captured_stages: int
    fallback_count: int
    """Nodes that compute on another backend than the first."""
    weight_bytes: int
    working_bytes: int


@dataclass(frozen=True)
class Finding:
    name: str
    op: str
    backend: str
    reason: str
    error: float
    fused_with: list[str]
    """The nodes that were computed with it, and share the suspicion."""


@dataclass(frozen=True)
class Check:
    first_divergence: Finding | None
    first_non_finite: Finding | None
    values_compared: int
    values_random: int
    worst_error: float
    output_error: float
    wrote_test: bool

    @property
    def ok(self) -> bool:
        return self.first_divergence is None


def plan_from(fields: tuple[Any, ...]) -> Plan:
    nodes = [
        Placement(name, op, where, dict(declined), is_fallback)
        for name, op, where, declined, is_fallback in fields[0]
    ]
    return Plan(nodes, *fields[1:])


def check_from(fields: tuple[Any, ...]) -> Check:
    divergence, non_finite = (Finding(*found) if found else None for found in fields[:2])
    return Check(divergence, non_finite, *fields[2:])

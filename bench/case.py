"""One row of the benchmark: a network that gx and the peers all get, weights and inputs alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from models import catalog, reference
from models.request import Request

if TYPE_CHECKING:
    from models.export import Network


@dataclass(frozen=True)
class Case:
    request: Request
    # Export with fixed sizes, as the PyTorch peer is compiled, instead of dynamic axes.
    static: bool
    root: Path
    precision: str
    backend: str
    group: str

    @property
    def folder(self) -> Path:
        marks = "-static" * self.static + "-tf32" * (self.precision == "tf32")
        return self.root / (self.request.folder_name + marks)

    @property
    def data_set(self) -> Path:
        return self.folder / "test_data_set_0"

    def network(self) -> "Network":
        """An encoder gets token ids alone, with no mask, and returns its hidden states alone."""
        from models.export import Network, fields

        whole = catalog.network(self.request)
        name, array = next(iter(whole.feeds[0].items()))
        outputs, call = whole.outputs[:1], whole.call
        if name == "input_ids":
            whole.module.pooler = None
            call = fields(*outputs)
        dynamic = {} if self.static else {name: whole.dynamic[name]}
        return Network(whole.module, call, outputs, [{name: array}], dynamic)


def write_folder(case: Case) -> Iterator[None]:
    """Exports the case, with ONNX Runtime's outputs, as the one step of a Remote."""
    from models.export import export

    assert case.request.exporter
    network = case.network()
    model = export(network, case.request.exporter, case.request.fp16)
    reference.write_folder(case.folder, model, network.feeds)
    yield

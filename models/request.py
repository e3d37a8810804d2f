"""Which form of which model to make."""

from dataclasses import dataclass

EXPORTERS = ("torchscript", "dynamo")


@dataclass(frozen=True)
class Request:
    name: str
    # None takes the published ONNX file, where there is one.
    exporter: str | None = None
    random: bool = False
    fp16: bool = False
    # Reach fp16 by converting the float32 file instead of exporting a half module.
    convert: bool = False
    # Either of these replaces the model's usual data sets with one of that size.
    batch: int | None = None
    length: int | None = None

    @property
    def sized(self) -> bool:
        return self.batch is not None or self.length is not None

    @property
    def folder_name(self) -> str:
        parts = [
            self.name,
            "random" if self.random else None,
            self.exporter,
            "fp16" if self.fp16 else None,
            "converted" if self.convert and self.exporter else None,
            f"batch{self.batch}" if self.batch else None,
            f"length{self.length}" if self.length else None,
        ]
        return "-".join(part for part in parts if part)

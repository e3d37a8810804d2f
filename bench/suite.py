"""The benchmark's groups of cases."""

from dataclasses import dataclass

CORE = ("minilm", "bert-base", "resnet50")
OTHERS = ("vit-base", "whisper-tiny-encoder", "mobilenet-v3", "convnext-tiny", "unet")
ENCODERS = ("minilm", "bert-base", "bert-tiny")


@dataclass(frozen=True)
class Group:
    name: str
    models: tuple[str, ...]
    batches: tuple[int, ...] = (1,)
    precisions: tuple[str, ...] = ("fp16",)


GROUPS = (
    Group("batch-1", CORE),
    Group("batch-32", CORE, (32,)),
    Group("others", OTHERS),
    Group("float32", ("bert-base", "resnet50"), (1, 32), ("fp32", "tf32")),
)

# Measured by bench.serving, on the export of this model at batch 1.
SERVING = Group("serving", ("bert-base",))

"""Our exceptions under ONNX Runtime's names."""

import graphexec

Fail = RuntimeException = EngineError = graphexec.Error
EPFail = graphexec.DeviceError
InvalidArgument = graphexec.InvalidArgument
InvalidGraph = InvalidProtobuf = graphexec.InvalidModel
NoSuchFile = graphexec.FileError
NotImplemented = graphexec.Unsupported

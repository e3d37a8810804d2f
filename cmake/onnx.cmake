# The parser that protobuf-c generates from our description of the ONNX messages.
set(onnx_proto ${PROJECT_SOURCE_DIR}/ir/onnx/gx_onnx.proto)
add_custom_command(
    OUTPUT ${generated}/gx_onnx.pb-c.c ${generated}/gx_onnx.pb-c.h
    COMMAND ${PROTOC_C} --c_out=${generated} -I${PROJECT_SOURCE_DIR}/ir/onnx ${onnx_proto}
    DEPENDS ${onnx_proto})
target_sources(gx_objects PRIVATE ${generated}/gx_onnx.pb-c.c ${generated}/gx_onnx.pb-c.h)

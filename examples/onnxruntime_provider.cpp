// An ONNX Runtime application that runs on graphexec. Only use_graphexec() knows of that.
//
// usage: onnxruntime_provider libgraphexec_provider.so digits.onnx
#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <array>
#include <cstring>
#include <iostream>

static void use_graphexec(Ort::Env &env, Ort::SessionOptions &options, const char *library) {
    env.RegisterExecutionProviderLibrary("graphexec", library);
    for (const Ort::ConstEpDevice &device : env.GetEpDevices()) {
        if (std::strcmp(device.EpName(), "GraphexecExecutionProvider") == 0) {
            options.AppendExecutionProvider_V2(env, {device}, Ort::KeyValuePairs());
            return;
        }
    }
}

static int64_t classify(Ort::Session session) {
    std::array<float, 64> pixels{};
    for (size_t row = 0; row < 8; row++)
        pixels[8 * row + 3] = pixels[8 * row + 4] = 16; // an upright stroke
    const std::array<int64_t, 3> shape{1, 8, 8};
    auto host = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    auto image = Ort::Value::CreateTensor(host, pixels.data(), pixels.size(), shape.data(), 3);
    const char *input = "image";
    const char *output = "digit";
    return *session.Run({}, &input, &image, 1, &output, 1)[0].GetTensorData<int64_t>();
}

int main(int count, char **arguments) try {
    if (count != 3) {
        std::cerr << "usage: onnxruntime_provider libgraphexec_provider.so digits.onnx\n";
        return 2;
    }
    Ort::InitApi(OrtGetApiBase()->GetApi(23)); // so that every release from 1.23 on will do
    Ort::Env env;
    Ort::SessionOptions options;
    options.AddConfigEntry("session.disable_cpu_ep_fallback", "1"); // all nodes, or an error
    use_graphexec(env, options, arguments[1]);
    std::cout << "digit: " << classify(Ort::Session(env, arguments[2], options)) << "\n";
    env.UnregisterExecutionProviderLibrary("graphexec");
} catch (const Ort::Exception &error) {
    std::cerr << error.what() << "\n";
    return 1;
}

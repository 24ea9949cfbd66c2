// Runs a file from `torchnorm export --like isaaclab` as a robot's controller does.
// It reads observations from stdin, and prints one line of actions for each.
//
//   g++ controller.cpp -lonnxruntime -o controller && ./controller policy.onnx < observations.txt
#include <onnxruntime_cxx_api.h>

#include <iostream>
#include <vector>

int main(int, char** argv) {
    Ort::Env env;
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1);  // a pool of threads makes the control loop jitter
    Ort::Session session(env, argv[1], options);
    const char *input_names[] = {"obs", "h_in", "c_in"}, *output_names[] = {"actions", "h_out", "c_out"};
    const size_t count = session.GetInputCount();  // 1 without a memory, 2 for a GRU, 3 for an LSTM

    Ort::AllocatorWithDefaultOptions allocator;
    std::vector<Ort::Value> inputs;
    auto size = [](Ort::Value& x) { return x.GetTensorTypeAndShapeInfo().GetElementCount(); };
    for (size_t i = 0; i < count; i++) {
        auto shape = session.GetInputTypeInfo(i).GetTensorTypeAndShapeInfo().GetShape();
        inputs.push_back(Ort::Value::CreateTensor<float>(allocator, shape.data(), shape.size()));
        std::fill_n(inputs[i].GetTensorMutableData<float>(), size(inputs[i]), 0.0f);
    }
    std::cout.precision(9);
    while (true) {
        for (size_t i = 0; i < size(inputs[0]); i++)
            if (!(std::cin >> inputs[0].GetTensorMutableData<float>()[i])) return 0;
        auto outputs = session.Run({}, input_names, inputs.data(), count, output_names, count);
        for (size_t i = 1; i < count; i++) inputs[i] = std::move(outputs[i]);
        for (size_t i = 0; i < size(outputs[0]); i++) std::cout << outputs[0].GetTensorData<float>()[i] << ' ';
        std::cout << '\n';
    }
}

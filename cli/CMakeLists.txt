add_executable(generate-artifacts flags.cc main.cc process.cc)
target_link_libraries(generate-artifacts PRIVATE onnxgrad::onnxgrad absl::strings CLI11::CLI11)

# Also a project of its own, against an installed onnxgrad: cmake -S examples -B build-examples
cmake_minimum_required(VERSION 3.25)
project(onnxgrad_examples LANGUAGES CXX)

if(NOT TARGET onnxgrad::onnxgrad)
  find_package(onnxgrad REQUIRED)
endif()

add_executable(custom_gradients custom_gradients/rules.cc)
target_link_libraries(custom_gradients PRIVATE onnxgrad::onnxgrad)

add_executable(custom_loss_example custom_loss/loss.cc)
target_link_libraries(custom_loss_example PRIVATE onnxgrad::onnxgrad)

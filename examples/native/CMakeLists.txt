# Also a project of its own, against an installed onnxgrad: cmake -S examples/native -B build-native
cmake_minimum_required(VERSION 3.25)
project(onnxgrad_native_example LANGUAGES C)

if(NOT TARGET onnxgrad::train)
  find_package(onnxgrad REQUIRED)
endif()

add_executable(train_in_c train.c)
set_target_properties(train_in_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(train_in_c PRIVATE onnxgrad::train)

cmake_minimum_required(VERSION 3.26)
project(onnxgrad VERSION 0.1.0 LANGUAGES CXX)

option(ONNXGRAD_BUILD_PYTHON "Build the Python extension" OFF)
option(ONNXGRAD_BUILD_TESTS "Build the C++ tests and examples" OFF)
option(ONNXGRAD_BUILD_FUZZERS "Build the libFuzzer targets (needs Clang)" OFF)
option(ONNXGRAD_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
include(GNUInstallDirs)

find_program(CCACHE_PROGRAM ccache)
if(CCACHE_PROGRAM AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE_PROGRAM}")
endif()

include(cmake/ObtainOnnx.cmake)
find_package(absl REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(nlohmann_json REQUIRED)
include(cmake/CheckpointSchema.cmake)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
if(ONNXGRAD_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()
if(ONNXGRAD_BUILD_FUZZERS)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

# The tests link these objects to reach the internals; everyone else links the shared library.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS
     ir/*.cc shape/*.cc blocks/*.cc passes/*.cc autograd/*.cc loss/*.cc optim/*.cc artifacts/*.cc)
add_library(onnxgrad_objects OBJECT ${sources})
target_include_directories(onnxgrad_objects PUBLIC include .)
target_compile_definitions(onnxgrad_objects PRIVATE ONNXGRAD_VERSION="${PROJECT_VERSION}")
target_compile_options(onnxgrad_objects PRIVATE -fno-semantic-interposition)
target_link_libraries(onnxgrad_objects PUBLIC
  ONNX::onnx ONNX::onnx_proto absl::statusor absl::strings absl::str_format absl::flat_hash_map
  absl::flat_hash_set absl::node_hash_map Eigen3::Eigen nlohmann_json::nlohmann_json
  onnxgrad_checkpoint_schema)
if(ONNXGRAD_SANITIZE)
  # These builds are barely optimised, so much of their time goes into parsing other libraries.
  target_precompile_headers(onnxgrad_objects PRIVATE
    <algorithm> <deque> <filesystem> <functional> <map> <set> <span> <variant>
    <absl/container/flat_hash_map.h> <absl/container/flat_hash_set.h> <absl/status/statusor.h>
    <absl/strings/str_cat.h> <onnx/onnx_pb.h>)
endif()

add_library(onnxgrad SHARED)
add_library(onnxgrad::onnxgrad ALIAS onnxgrad)
target_include_directories(onnxgrad PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(onnxgrad PUBLIC cxx_std_20)
target_link_libraries(onnxgrad PUBLIC absl::statusor PRIVATE $<BUILD_INTERFACE:onnxgrad_objects>)
if(NOT APPLE)
  # Keeps our copy of ONNX apart from any other in the process.
  target_link_options(onnxgrad PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic-functions)
endif()

add_subdirectory(cli)
if(ONNXGRAD_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(ONNXGRAD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(examples)
endif()
if(ONNXGRAD_BUILD_FUZZERS)
  add_subdirectory(tests/fuzz)
endif()
include(cmake/Install.cmake)

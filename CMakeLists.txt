cmake_minimum_required(VERSION 3.26)
project(onnxgrad VERSION 0.2.0 LANGUAGES CXX)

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

include(cmake/Parts.cmake)
onnxgrad_add_part(base absl::statusor absl::strings absl::str_format absl::flat_hash_map
                  absl::flat_hash_set absl::node_hash_map Eigen3::Eigen)
onnxgrad_add_part(checkpoint base nlohmann_json::nlohmann_json onnxgrad_checkpoint_schema)
onnxgrad_add_part(ir base ONNX::onnx ONNX::onnx_proto)
onnxgrad_add_part(shape ir)
onnxgrad_add_part(blocks shape)
onnxgrad_add_part(onnx_io blocks)
onnxgrad_add_part(passes onnx_io)
onnxgrad_add_part(autograd onnx_io)
onnxgrad_add_part(loss onnx_io)
onnxgrad_add_part(optim blocks)
onnxgrad_add_part(parameters autograd passes checkpoint)
onnxgrad_add_part(targets parameters optim)
onnxgrad_add_part(artifacts targets loss)

onnxgrad_list_files(loss/kinds loss/kind.h LossKind)
onnxgrad_list_files(optim/kinds optim/kind.h OptimizerKind)
onnxgrad_list_files(parameters/exporters parameters/exporter.h Exporter)

# Without optimisation, Eigen takes minutes to merge the adapters of a small language model.
set_source_files_properties(parameters/adapters/matrix.cc PROPERTIES
  COMPILE_OPTIONS $<$<CONFIG:Debug>:-O2> SKIP_PRECOMPILE_HEADERS ON)

target_compile_definitions(onnxgrad_base PRIVATE ONNXGRAD_VERSION="${PROJECT_VERSION}")
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(copy_file_range unistd.h ONNXGRAD_HAS_COPY_FILE_RANGE)
if(ONNXGRAD_HAS_COPY_FILE_RANGE)
  target_compile_definitions(onnxgrad_base PRIVATE ONNXGRAD_HAS_COPY_FILE_RANGE)
endif()

# The tests link the parts to reach the internals; everyone else links the shared library.
add_library(onnxgrad SHARED ${onnxgrad_objects})
add_library(onnxgrad::onnxgrad ALIAS onnxgrad)
set_target_properties(onnxgrad PROPERTIES SOVERSION 0)
target_include_directories(onnxgrad PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(onnxgrad PUBLIC cxx_std_20)
target_link_libraries(onnxgrad PUBLIC absl::statusor PRIVATE $<BUILD_INTERFACE:onnxgrad_artifacts>)
# Only the public headers' symbols are visible. These lists also hide the templates of other
# libraries, and our copy of ONNX, which must stay apart from any other in the process.
if(APPLE)
  target_link_options(onnxgrad PRIVATE "LINKER:-exported_symbol,__Z*N8onnxgrad*"
                      "LINKER:-exported_symbol,__ZNK8onnxgrad*")
else()
  target_link_options(onnxgrad PRIVATE LINKER:-Bsymbolic-functions
                      "LINKER:--version-script,${PROJECT_SOURCE_DIR}/cmake/exports.map")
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

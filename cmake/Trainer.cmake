# The native trainer: the library onnxgrad::train, and train-artifacts.

include("${CMAKE_CURRENT_LIST_DIR}/ObtainAbseil.cmake")

# The generator has its own copy of the lower parts, since it is built on the system's Abseil.
add_library(native_headers INTERFACE)
target_include_directories(native_headers INTERFACE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
target_include_directories(native_headers SYSTEM INTERFACE
  "${XXHASH_INCLUDE_DIR}" "${UTFCPP_INCLUDE_DIR}" "${ONNXGRAD_ONNXRUNTIME_HEADERS}")
target_link_libraries(native_headers INTERFACE onnxgrad_abseil onnxgrad_checkpoint_schema
                      Eigen3::Eigen nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
set(lower_part native_headers)
foreach(folder base checkpoint train c_api)
  onnxgrad_add_folder_library(native_${folder} ${folder})
  target_link_libraries(native_${folder} PUBLIC ${lower_part})
  set(lower_part native_${folder})
endforeach()
target_compile_definitions(native_base PRIVATE ${onnxgrad_base_definitions})
# The linter reads one copy.
set_target_properties(native_base native_checkpoint native_train PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_library(onnxgrad-train SHARED $<TARGET_OBJECTS:native_c_api>)
add_library(onnxgrad::train ALIAS onnxgrad-train)
set_target_properties(onnxgrad-train PROPERTIES
  OUTPUT_NAME onnxgrad_train EXPORT_NAME train SOVERSION 1)
target_include_directories(onnxgrad-train PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(onnxgrad-train PRIVATE $<BUILD_INTERFACE:native_c_api>)

# The tests and the fuzz target also use these two.
add_library(train_command STATIC cli/process.cc cli/train/examples.cc cli/train/find_runtime.cc)
target_link_libraries(train_command PUBLIC native_checkpoint)
add_executable(train-artifacts cli/train/flags.cc cli/train/main.cc)
set_target_properties(train-artifacts PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/cli")
# The command is one file to copy, so it holds the trainer itself.
target_link_libraries(train-artifacts PRIVATE train_command native_c_api CLI11::CLI11)
onnxgrad_compile_for_size(native_checkpoint native_train native_c_api train_command train-artifacts)

# Only the C functions are visible, and what they do not reach is dropped.
if(APPLE)
  target_link_options(onnxgrad-train PRIVATE "LINKER:-exported_symbol,_Onnxgrad*" LINKER:-dead_strip)
else()
  target_link_options(onnxgrad-train PRIVATE LINKER:--gc-sections,--as-needed
                      "LINKER:--version-script,${PROJECT_SOURCE_DIR}/cmake/train_exports.map")
  target_link_options(train-artifacts PRIVATE LINKER:--gc-sections,--as-needed)
endif()

if(ONNXGRAD_BUILD_TESTS OR ONNXGRAD_BUILD_FUZZERS)
  add_subdirectory(tests/train)
endif()
if(ONNXGRAD_BUILD_TESTS)
  add_subdirectory(examples/native)
endif()

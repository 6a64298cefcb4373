# The native trainer: the library onnxgrad::train, and train-artifacts.

# The block keeps this part out of the generator's library.
block()
  set(onnxgrad_parts ${onnxgrad_parts} train)
  onnxgrad_add_part(c_api train)
endblock()
target_include_directories(onnxgrad_c_api SYSTEM PUBLIC "${ONNXGRAD_ONNXRUNTIME_HEADERS}")

add_library(onnxgrad-train SHARED $<TARGET_OBJECTS:onnxgrad_c_api>)
add_library(onnxgrad::train ALIAS onnxgrad-train)
set_target_properties(onnxgrad-train PROPERTIES
  OUTPUT_NAME onnxgrad_train EXPORT_NAME train SOVERSION 1)
target_include_directories(onnxgrad-train PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(onnxgrad-train PRIVATE $<BUILD_INTERFACE:onnxgrad_c_api>)

# The tests and the fuzz target also use these two.
add_library(train_command STATIC cli/process.cc cli/train/examples.cc cli/train/find_runtime.cc)
target_link_libraries(train_command PUBLIC onnxgrad_checkpoint)
add_executable(train-artifacts cli/train/flags.cc cli/train/main.cc)
set_target_properties(train-artifacts PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/cli")

# The command is one file to copy. Where Abseil is installed as shared libraries, the archives beside
# those come first in the link, and the linker drops the rest. The trainer's library cannot do the
# same, since Debian's archives are not position-independent.
get_target_property(abseil_library absl::status LOCATION)
cmake_path(GET abseil_library PARENT_PATH abseil_folder)
file(GLOB abseil_archives "${abseil_folder}/libabsl_*.a")
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND abseil_archives)
  set(own_archives train_command onnxgrad_c_api onnxgrad_train onnxgrad_checkpoint onnxgrad_base)
  list(TRANSFORM own_archives REPLACE ".+" "$<TARGET_FILE:\\0>")
  target_link_libraries(train-artifacts PRIVATE
    -Wl,--start-group ${own_archives} ${abseil_archives} -Wl,--end-group)
endif()
target_link_libraries(train-artifacts PRIVATE train_command onnxgrad_c_api CLI11::CLI11)

# The time goes into onnxruntime, and apps care for size. Only these two loop over elements.
if(NOT ONNXGRAD_SANITIZE)
  foreach(target onnxgrad_checkpoint onnxgrad_train onnxgrad_c_api train_command train-artifacts)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-Os>)
  endforeach()
  set_source_files_properties(train/buffer.cc checkpoint/finite.cc PROPERTIES
    COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
endif()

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

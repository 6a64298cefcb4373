# The native trainer: the library onnxgrad::train, and train-artifacts.

# The block keeps this part out of the generator's library.
block()
  set(onnxgrad_parts ${onnxgrad_parts} train)
  onnxgrad_add_part(c_api train ${CMAKE_DL_LIBS})
endblock()
target_include_directories(onnxgrad_c_api SYSTEM PUBLIC "${ONNXGRAD_ONNXRUNTIME_HEADERS}")

add_library(onnxgrad-train SHARED $<TARGET_OBJECTS:onnxgrad_c_api>)
add_library(onnxgrad::train ALIAS onnxgrad-train)
set_target_properties(onnxgrad-train PROPERTIES
  OUTPUT_NAME onnxgrad_train EXPORT_NAME train SOVERSION 1)
target_include_directories(onnxgrad-train PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

# Apps should need no library but the C and C++ runtimes. Where Abseil is installed as shared
# libraries, the archives beside those come first in the link, and the linker drops the rest.
function(onnxgrad_link_without_shared_abseil target)
  get_target_property(library absl::status LOCATION)
  cmake_path(GET library PARENT_PATH folder)
  file(GLOB archives "${folder}/libabsl_*.a")
  if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND archives)
    set(parts ${ARGN} onnxgrad_checkpoint onnxgrad_base)
    list(TRANSFORM parts REPLACE ".+" "$<TARGET_FILE:\\0>")
    target_link_libraries(${target} PRIVATE -Wl,--start-group ${parts} ${archives} -Wl,--end-group)
  endif()
  target_link_libraries(${target} PRIVATE ${ARGN})
endfunction()
onnxgrad_link_without_shared_abseil(onnxgrad-train onnxgrad_c_api onnxgrad_train)

# The tests and the fuzz target also use these two.
add_library(train_command STATIC cli/train/examples.cc cli/train/find_runtime.cc)
target_link_libraries(train_command PUBLIC onnxgrad::train onnxgrad_checkpoint ${CMAKE_DL_LIBS})
add_executable(train-artifacts cli/train/flags.cc cli/train/main.cc)
onnxgrad_link_without_shared_abseil(train-artifacts train_command)
target_link_libraries(train-artifacts PRIVATE CLI11::CLI11)
set_target_properties(train-artifacts PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/cli")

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

# Generates the accessors of the `ort` checkpoint and of .onnx_adapter files from their schemas.

# FlatBuffers has changed the spelling of its package file between releases.
find_package(flatbuffers CONFIG REQUIRED NAMES flatbuffers FlatBuffers Flatbuffers)
if(TARGET flatbuffers::flatc)
  set(ONNXGRAD_FLATC flatbuffers::flatc)
else()
  find_program(ONNXGRAD_FLATC flatc REQUIRED)
endif()

set(generated_dir "${PROJECT_BINARY_DIR}/generated")
foreach(schema ort_checkpoint onnx_adapter)
  set(source "${PROJECT_SOURCE_DIR}/checkpoint/${schema}.fbs")
  list(APPEND accessors "${generated_dir}/${schema}_generated.h")
  add_custom_command(
    OUTPUT "${generated_dir}/${schema}_generated.h"
    COMMAND ${ONNXGRAD_FLATC} --cpp -o "${generated_dir}" "${source}"
    DEPENDS "${source}"
    VERBATIM)
endforeach()

# An interface library with a source is a build step, which those who link it wait for.
add_library(onnxgrad_checkpoint_schema INTERFACE ${accessors})
target_include_directories(onnxgrad_checkpoint_schema SYSTEM INTERFACE "${generated_dir}")

# Only the headers are needed, so nothing is linked.
foreach(library flatbuffers::flatbuffers flatbuffers::flatbuffers_shared)
  if(TARGET ${library})
    target_include_directories(onnxgrad_checkpoint_schema SYSTEM INTERFACE
                               $<TARGET_PROPERTY:${library},INTERFACE_INCLUDE_DIRECTORIES>)
  endif()
endforeach()

# Generates the accessors of the `ort` checkpoint from its schema.

# FlatBuffers has changed the spelling of its package file between releases.
find_package(flatbuffers CONFIG REQUIRED NAMES flatbuffers FlatBuffers Flatbuffers)
if(TARGET flatbuffers::flatc)
  set(ONNXGRAD_FLATC flatbuffers::flatc)
else()
  find_program(ONNXGRAD_FLATC flatc REQUIRED)
endif()

set(checkpoint_schema "${PROJECT_SOURCE_DIR}/checkpoint/ort_checkpoint.fbs")
set(generated_dir "${PROJECT_BINARY_DIR}/generated")
add_custom_command(
  OUTPUT "${generated_dir}/ort_checkpoint_generated.h"
  COMMAND ${ONNXGRAD_FLATC} --cpp -o "${generated_dir}" "${checkpoint_schema}"
  DEPENDS "${checkpoint_schema}"
  VERBATIM)

# An interface library with a source is a build step, which those who link it wait for.
add_library(onnxgrad_checkpoint_schema INTERFACE "${generated_dir}/ort_checkpoint_generated.h")
target_include_directories(onnxgrad_checkpoint_schema SYSTEM INTERFACE "${generated_dir}")

# Only the headers are needed, so nothing is linked.
foreach(library flatbuffers::flatbuffers flatbuffers::flatbuffers_shared)
  if(TARGET ${library})
    target_include_directories(onnxgrad_checkpoint_schema SYSTEM INTERFACE
                               $<TARGET_PROPERTY:${library},INTERFACE_INCLUDE_DIRECTORIES>)
  endif()
endforeach()

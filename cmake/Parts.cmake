# Each top-level folder of the library is one static library, onnxgrad_<folder>.

set(onnxgrad_parts "")
set(onnxgrad_objects "")

# onnxgrad_add_part(FOLDER DEPENDENCY...), where a dependency is an earlier part or any target.
function(onnxgrad_add_part folder)
  set(target onnxgrad_${folder})
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cc)
  add_library(${target} STATIC ${sources})
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)

  # The source root is on no include path. A part sees a link to its own folder and those of its
  # dependencies, so an include that points upwards does not compile.
  set(view "${PROJECT_BINARY_DIR}/parts/${folder}")
  file(MAKE_DIRECTORY "${view}")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${folder}" "${view}/${folder}" SYMBOLIC)
  target_include_directories(${target} PUBLIC "${view}" "${PROJECT_SOURCE_DIR}/include")
  foreach(dependency IN LISTS ARGN)
    if(dependency IN_LIST onnxgrad_parts)
      set(dependency onnxgrad_${dependency})
    endif()
    target_link_libraries(${target} PUBLIC ${dependency})
  endforeach()

  # Builds that are barely optimised spend much of their time on parsing other libraries.
  if(ONNXGRAD_SANITIZE OR CMAKE_BUILD_TYPE STREQUAL "Debug")
    if(folder STREQUAL "ir")
      target_precompile_headers(${target} PRIVATE
        <algorithm> <deque> <filesystem> <functional> <map> <set> <span> <variant>
        <absl/container/flat_hash_map.h> <absl/container/flat_hash_set.h> <absl/status/statusor.h>
        <absl/strings/str_cat.h> <onnx/onnx_pb.h>)
    elseif("ir" IN_LIST onnxgrad_parts)
      target_precompile_headers(${target} REUSE_FROM onnxgrad_ir)
    endif()
  endif()
  set(onnxgrad_parts ${onnxgrad_parts} ${folder} PARENT_SCOPE)
  set(onnxgrad_objects ${onnxgrad_objects} $<TARGET_OBJECTS:${target}> PARENT_SCOPE)
endfunction()

# Defines All<TYPE>s() as the list of what the files of FOLDER define, so that a new file needs no
# entry elsewhere. With the type LossKind, cross_entropy.cc defines CrossEntropyLossKind().
function(onnxgrad_list_files folder header type)
  file(GLOB files CONFIGURE_DEPENDS ${folder}/*.cc)
  foreach(file IN LISTS files)
    cmake_path(GET file STEM stem)
    string(REPLACE "_" ";" words "${stem}")
    set(call "")
    foreach(word IN LISTS words)
      string(SUBSTRING "${word}" 0 1 initial)
      string(SUBSTRING "${word}" 1 -1 rest)
      string(TOUPPER "${initial}" initial)
      string(APPEND call "${initial}${rest}")
    endforeach()
    string(APPEND declarations "${type} ${call}${type}();\n")
    string(APPEND calls "${call}${type}(), ")
  endforeach()
  set(source "${PROJECT_BINARY_DIR}/generated/all_${type}s.cc")
  file(CONFIGURE OUTPUT "${source}" @ONLY CONTENT [[
#include "@header@"
namespace onnxgrad {
@declarations@std::vector<@type@> All@type@s() { return {@calls@}; }
}
]])
  cmake_path(GET folder PARENT_PATH part)
  target_sources(onnxgrad_${part} PRIVATE "${source}")
endfunction()

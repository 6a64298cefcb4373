# Finds ONNX. Where no recent one is installed, builds the pinned source release once into a cache
# that all checkouts and build folders share.

set(ONNXGRAD_ONNX_VERSION 1.24.0)
set(ONNXGRAD_ONNX_SHA256 71c1e22aaca5228f64475bdc6b0ae95b71156967fcc0a0792df23ec186d46350)

set(ONNXGRAD_ONNX_ARCHIVE "" CACHE FILEPATH "A local copy of ONNX's source release, for offline builds")

include("${CMAKE_CURRENT_LIST_DIR}/PinnedSource.cmake")

function(onnxgrad_build_onnx prefix)
  file(LOCK "${prefix}.lock" GUARD FUNCTION)
  if(EXISTS "${prefix}/complete")
    return()
  endif()
  message(STATUS "Building ONNX ${ONNXGRAD_ONNX_VERSION} into ${prefix} (once; a few minutes)")
  find_package(Python REQUIRED COMPONENTS Interpreter)
  set(work "${prefix}.work")
  file(REMOVE_RECURSE "${work}" "${prefix}")
  onnxgrad_unpack_source(onnx ${ONNXGRAD_ONNX_VERSION} ${ONNXGRAD_ONNX_SHA256}
                         ONNXGRAD_ONNX_ARCHIVE "${work}")

  # The lite runtime registers no descriptors, so a second ONNX in the process cannot clash with it.
  onnxgrad_run("configure ONNX" "${CMAKE_COMMAND}" -G "${CMAKE_GENERATOR}"
               -S "${work}/onnx-${ONNXGRAD_ONNX_VERSION}" -B "${work}/build"
               "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}"
               "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
               "-DPython3_EXECUTABLE=${Python_EXECUTABLE}"
               "-DCMAKE_INSTALL_PREFIX=${prefix}" -DCMAKE_INSTALL_LIBDIR=lib
               -DCMAKE_BUILD_TYPE=Release "-DCMAKE_CXX_FLAGS_RELEASE=-O2 -DNDEBUG"
               -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DONNX_BUILD_PYTHON=OFF
               -DONNX_USE_PROTOBUF_SHARED_LIBS=ON -DONNX_USE_LITE_PROTO=ON)
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  onnxgrad_run("build ONNX" "${CMAKE_COMMAND}" --build "${work}/build" --parallel ${cores})
  onnxgrad_run("install ONNX" "${CMAKE_COMMAND}" --install "${work}/build")
  file(REMOVE_RECURSE "${work}")
  file(TOUCH "${prefix}/complete")
endfunction()

find_package(Protobuf REQUIRED)
find_package(ONNX ${ONNXGRAD_ONNX_VERSION} CONFIG QUIET)
if(NOT ONNX_FOUND)
  set(onnx_prefix "${ONNXGRAD_CACHE_DIR}/onnx-${ONNXGRAD_ONNX_VERSION}-protobuf-${Protobuf_VERSION}")
  onnxgrad_build_onnx("${onnx_prefix}")
  find_package(ONNX ${ONNXGRAD_ONNX_VERSION} CONFIG REQUIRED PATHS "${onnx_prefix}" NO_DEFAULT_PATH)
endif()

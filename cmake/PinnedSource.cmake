# Unpacks a source package of PyPI whose hash is pinned.

include_guard()

function(onnxgrad_run step)
  execute_process(COMMAND ${ARGN} RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(NOT status EQUAL 0)
    message(FATAL_ERROR "${log}\nCould not ${step}; the output is above.")
  endif()
endfunction()

# Leaves FOLDER/PACKAGE-VERSION. The variable ARCHIVE_OPTION may name a local copy. Otherwise pip
# does the download, so that the user's index, proxy and certificates apply.
function(onnxgrad_unpack_source package version sha256 archive_option folder)
  set(archive "${${archive_option}}")
  if(NOT archive)
    find_package(Python REQUIRED COMPONENTS Interpreter)
    file(WRITE "${folder}/requirement.txt" "${package}==${version} --hash=sha256:${sha256}\n")
    onnxgrad_run("download ${package} with pip (offline, set ${archive_option})"
                 "${Python_EXECUTABLE}" -m pip download --no-deps --no-binary ${package}
                 --dest "${folder}" -r "${folder}/requirement.txt")
    set(archive "${folder}/${package}-${version}.tar.gz")
  endif()
  file(SHA256 "${archive}" found)
  if(NOT found STREQUAL sha256)
    message(FATAL_ERROR "${archive} has the SHA-256 ${found}, not ${sha256}.")
  endif()
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${folder}")
endfunction()

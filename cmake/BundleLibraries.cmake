# Puts abseil and protobuf into the wheel, beside the library. auditwheel would do the same, but
# replaces the native CLI with a Python launcher, and does not take part in `pip install .`.

# Unlike a RUNPATH, an RPATH also serves the dependencies of dependencies.
foreach(target ${libraries} _core ${commands})
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
endforeach()

foreach(target IN LISTS libraries)
  install(CODE "list(APPEND our_libraries \"$<TARGET_FILE:${target}>\")")
endforeach()
foreach(target IN LISTS commands)
  install(CODE "list(APPEND our_commands \"$<TARGET_FILE:${target}>\")")
endforeach()
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES
       LIBRARIES ${our_libraries} MODULES "$<TARGET_FILE:_core>" EXECUTABLES ${our_commands}
       PRE_INCLUDE_REGEXES "^lib(absl_|protobuf|utf8_|onnx[._])" PRE_EXCLUDE_REGEXES "."
       RESOLVED_DEPENDENCIES_VAR libraries)
  foreach(library IN LISTS libraries)
    # A wheel holds no symbolic links, so the file takes the name by which it is loaded.
    cmake_path(GET library FILENAME soname)
    file(COPY_FILE "${library}" "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/onnxgrad/${soname}")
  endforeach()
]])

# The notices of what is bundled or compiled in, where the system keeps them as Debian does.
foreach(package libabsl-dev libcli11-dev libeigen3-dev libflatbuffers-dev libprotobuf-dev
                libutfcpp-dev libxxhash-dev nlohmann-json3-dev)
  install(FILES "/usr/share/doc/${package}/copyright" OPTIONAL RENAME "${package}"
          DESTINATION "${SKBUILD_METADATA_DIR}/licenses/third_party")
endforeach()

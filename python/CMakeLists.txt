find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# pybind11 is a Python package, so its interpreter knows where the CMake files are.
execute_process(COMMAND "${Python_EXECUTABLE}" -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(pybind11 3 CONFIG REQUIRED HINTS "${pybind11_hint}")

file(GLOB binding_sources CONFIGURE_DEPENDS bindings/*.cc)
pybind11_add_module(_core NO_EXTRAS ${binding_sources})
onnxgrad_compile_by_folder(_core)
target_link_libraries(_core PRIVATE onnxgrad::onnxgrad onnxgrad_train)
# The bindings are many templates and do no real work, so they are compiled for size.
target_compile_options(_core PRIVATE $<$<CONFIG:Release>:-Os>)

# Links to the sources beside the extension make this build folder importable as it is.
set(package_dir "${CMAKE_CURRENT_BINARY_DIR}/onnxgrad")
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package_dir}")
file(MAKE_DIRECTORY "${package_dir}")
file(GLOB package_entries CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/onnxgrad"
     onnxgrad/*)
list(REMOVE_ITEM package_entries __pycache__)
foreach(entry IN LISTS package_entries)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/onnxgrad/${entry}" "${package_dir}/${entry}"
       SYMBOLIC)
endforeach()

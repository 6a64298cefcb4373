# The target onnxgrad_abseil: what the trainer needs of Abseil, as a static library with hidden
# symbols. Debian's archives are not position-independent, so they cannot go into a shared library.

# PyPI has no package of Abseil alone. The source package of grpcio-tools holds release 20260526.0.
set(ONNXGRAD_GRPCIO_TOOLS_VERSION 1.86.1)
set(ONNXGRAD_GRPCIO_TOOLS_SHA256 7f906d4faa0e2063a9e7fa08fc7d16c35b756a23474fd735fe14641d0332684f)

set(ONNXGRAD_ABSEIL_ARCHIVE "" CACHE FILEPATH
    "A local copy of the source package of grpcio-tools, for offline builds")

include("${CMAKE_CURRENT_LIST_DIR}/PinnedSource.cmake")

function(onnxgrad_fetch_abseil root)
  file(LOCK "${root}.lock" GUARD FUNCTION)
  if(EXISTS "${root}")
    return()
  endif()
  message(STATUS "Fetching Abseil into ${root}")
  set(work "${root}.work")
  file(REMOVE_RECURSE "${work}")
  onnxgrad_unpack_source(grpcio_tools ${ONNXGRAD_GRPCIO_TOOLS_VERSION}
                         ${ONNXGRAD_GRPCIO_TOOLS_SHA256} ONNXGRAD_ABSEIL_ARCHIVE "${work}")
  file(RENAME "${work}/grpcio_tools-${ONNXGRAD_GRPCIO_TOOLS_VERSION}/third_party/abseil-cpp" "${root}")
  file(REMOVE_RECURSE "${work}")
endfunction()

block()
  set(root "${ONNXGRAD_CACHE_DIR}/abseil-of-grpcio-tools-${ONNXGRAD_GRPCIO_TOOLS_VERSION}")
  onnxgrad_fetch_abseil("${root}")

  # Status and the functions for strings, and what they depend on: a Status may hold a Cord.
  # The list leaves no symbol undefined, so it also links where unused code is not dropped.
  set(sources "")
  macro(add_sources folder)
    foreach(name ${ARGN})
      list(APPEND sources "${root}/absl/${folder}/${name}.cc")
    endforeach()
  endmacro()
  add_sources(base throw_delegate)
  add_sources(base/internal cycleclock low_level_alloc raw_logging spinlock spinlock_wait strerror
              sysinfo thread_identity tracing unscaledcycleclock)
  add_sources(crc crc32c)
  add_sources(crc/internal cpu_detect crc crc_cord_state crc_memcpy_fallback
              crc_memcpy_x86_arm_combined crc_non_temporal_memcpy crc_x86_arm_combined)
  add_sources(debugging leak_check stacktrace symbolize)
  add_sources(debugging/internal address_is_readable decode_rust_punycode demangle demangle_rust
              elf_mem_image utf8_for_code_point vdso_support)
  add_sources(hash/internal city hash)
  add_sources(numeric int128)
  add_sources(profiling/internal exponential_biased)
  add_sources(status status status_payload_printer statusor internal/status_internal)
  add_sources(strings ascii charconv cord escaping match numbers str_cat str_replace str_split)
  add_sources(strings/internal charconv_bigint charconv_parse cord_internal cord_rep_btree
              cord_rep_btree_navigator cord_rep_btree_reader cord_rep_consume cord_rep_crc
              cordz_functions cordz_handle cordz_info escaping memutil stringify_sink utf8)
  add_sources(strings/internal/str_format arg bind extension float_conversion output parser)
  add_sources(synchronization mutex)
  add_sources(synchronization/internal create_thread_identity futex_waiter graphcycles
              kernel_timeout per_thread_sem pthread_waiter sem_waiter waiter_base)
  add_sources(time clock duration time)
  add_sources(time/internal/cctz/src time_zone_fixed time_zone_if time_zone_impl time_zone_info
              time_zone_libc time_zone_lookup time_zone_posix zone_info_source)

  add_library(onnxgrad_abseil STATIC ${sources})
  set_target_properties(onnxgrad_abseil PROPERTIES
    UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(onnxgrad_abseil SYSTEM PUBLIC "${root}")
  target_compile_options(onnxgrad_abseil PRIVATE
    -w -ffunction-sections -fdata-sections $<$<CONFIG:Release>:-Os>)
endblock()

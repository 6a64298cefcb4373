find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cc ../fuzz/*_target.cc ../fuzz/*_targets.cc)
add_executable(onnxgrad_tests ${test_sources})
onnxgrad_compile_by_folder(onnxgrad_tests)
target_compile_definitions(onnxgrad_tests PRIVATE ONNXGRAD_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# Optimising the tests would take longer than running them.
target_compile_options(onnxgrad_tests PRIVATE -O0)
target_include_directories(onnxgrad_tests PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(onnxgrad_tests PRIVATE onnxgrad_artifacts GTest::gtest_main)
include(GoogleTest)
gtest_discover_tests(onnxgrad_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)

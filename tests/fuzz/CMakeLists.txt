add_library(fuzzed_readers STATIC checkpoint_targets.cc model_loader_target.cc)
target_include_directories(fuzzed_readers PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(fuzzed_readers PUBLIC onnxgrad_checkpoint onnxgrad_onnx_io)

# Without instrumentation, which would only slow it down.
add_library(model_mutator OBJECT model_mutator.cc)
target_include_directories(model_mutator PRIVATE "${PROJECT_SOURCE_DIR}")
target_compile_options(model_mutator PRIVATE -fno-sanitize=all)
target_link_libraries(model_mutator PUBLIC ONNX::onnx ONNX::onnx_proto)

function(onnxgrad_add_fuzzer name function)
  add_executable(fuzz_${name} entry.cc)
  target_compile_definitions(fuzz_${name} PRIVATE ONNXGRAD_FUZZ_TARGET=${function})
  target_link_libraries(fuzz_${name} PRIVATE ${ARGN})
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endfunction()

onnxgrad_add_fuzzer(model_loader FuzzModelLoader fuzzed_readers model_mutator)
onnxgrad_add_fuzzer(ort_checkpoint FuzzOrtCheckpoint fuzzed_readers)
onnxgrad_add_fuzzer(safetensors FuzzSafetensors fuzzed_readers)
onnxgrad_add_fuzzer(pipeline FuzzPipeline fuzzed_readers onnxgrad_artifacts model_mutator)
target_sources(fuzz_pipeline PRIVATE pipeline_target.cc)

// libFuzzer's entry point, compiled once for each target.

#include <cstdint>
#include <cstdlib>
#include <iostream>

#include "tests/fuzz/targets.h"

// The fallback is for tools that read this file without its compile command.
#ifndef ONNXGRAD_FUZZ_TARGET
#define ONNXGRAD_FUZZ_TARGET FuzzPipeline
#endif

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const absl::Status finding = onnxgrad::ONNXGRAD_FUZZ_TARGET(std::string(data, data + size));
  if (finding.ok()) return 0;
  std::cerr << "FINDING: " << finding << '\n';
  std::abort();
}

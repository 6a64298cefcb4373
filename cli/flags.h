// The command line of generate-artifacts.

#ifndef ONNXGRAD_CLI_FLAGS_H_
#define ONNXGRAD_CLI_FLAGS_H_

#include <filesystem>
#include <variant>

#include "onnxgrad/artifacts.h"

namespace onnxgrad::cli {

enum class ExitCode : uint8_t { kDone = 0, kRefused = 1, kBadUsage = 2 };

struct Request {
  std::filesystem::path model;
  Options options;
};

// Gives an exit code where it has printed all there is to say: help, a listing, or a usage error.
std::variant<Request, ExitCode> ParseFlags(int argc, const char* const* argv);

}  // namespace onnxgrad::cli

#endif  // ONNXGRAD_CLI_FLAGS_H_

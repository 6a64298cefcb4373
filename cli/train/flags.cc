#include "flags.h"

#include <getopt.h>

#include <cmath>
#include <functional>
#include <iostream>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/status.h"
#include "onnxgrad/artifacts.h"

namespace onnxgrad::cli {
namespace {

constexpr char kHelp[] = R"(Trains a set of artifacts of target standard, without Python.

usage: train-artifacts FOLDER --data FILE --batch-size N --steps N -o FILE [OPTION...]

  --data FILE          safetensors, with one tensor for each input and the examples along its
                       first axis. Batches follow in order, and wrap around
  --batch-size N
  --steps N            how many steps this run takes
  -o, --output FILE    the checkpoint to write. It holds the optimizer's state. An earlier
                       one that this run did not start from is kept under another name
  --export FILE        also writes the tuned model, as `onnxgrad export` would
  --learning-rate X    default: the checkpoint's, or else 0.001
  --checkpoint FILE    goes on from it, with the next batch. Default: the set's own
  --load-from FILE     a warm start: takes the tensors of that checkpoint that fit this set
  --shuffle SEED       takes the examples in another order in each pass
  --save-every N       also writes the checkpoint after each N steps
  --threads N          default: one for each core
  --prefix TEXT        that of the set's files
  --runtime FILE       the libonnxruntime to use. Default: the installed one
  --help, --version

Ctrl-C, or a terminal that closes, finishes the step and writes the checkpoint.
Exit status: 0 done, 1 input refused or training failed, 2 bad usage, 130 interrupted.
)";

struct Flag {
  const char* name;
  const char* expected;
  std::function<bool(const std::string&)> parse;
  bool is_missing = false;  // True for a required flag, until it is seen.
};

Flag TextFlag(const char* name, std::string& field, bool required = false) {
  return {name, "a name", [&](const std::string& text) { return !(field = text).empty(); },
          required};
}

Flag CountFlag(const char* name, auto& field, bool required = false) {
  return {name, "a whole number above 0",
          [&](const std::string& text) { return absl::SimpleAtoi(text, &field) && field > 0; },
          required};
}

std::vector<Flag> FlagsOf(TrainRequest& request) {
  const auto parse_rate = [&request](const std::string& text) {
    float& rate = request.learning_rate.emplace();
    return absl::SimpleAtof(text, &rate) && std::isfinite(rate) && rate >= 0;
  };
  const auto parse_seed = [&request](const std::string& text) {
    return absl::SimpleAtoi(text, &request.shuffle.emplace());
  };
  return {TextFlag("output", request.output, /*required=*/true),  // First, as -o stands for it.
          TextFlag("data", request.data, /*required=*/true),
          CountFlag("batch-size", request.batch_size, /*required=*/true),
          CountFlag("steps", request.steps, /*required=*/true),
          {"learning-rate", "a finite number from 0 up", parse_rate},
          TextFlag("export", request.tuned_model),
          TextFlag("checkpoint", request.checkpoint),
          TextFlag("load-from", request.load_from),
          {"shuffle", "a whole number from 0 up", parse_seed},
          CountFlag("save-every", request.save_every),
          CountFlag("threads", request.threads),
          TextFlag("prefix", request.prefix),
          TextFlag("runtime", request.runtime)};
}

}  // namespace

absl::StatusOr<std::optional<TrainRequest>> ParseTrainFlags(int argc, char** argv) {
  constexpr int kFirstFlag = 256;  // Above the letters of short options.
  TrainRequest request;
  std::vector<Flag> flags = FlagsOf(request);
  std::vector<option> options = {{"help", no_argument, nullptr, 'h'},
                                 {"version", no_argument, nullptr, 'V'}};
  for (int i = 0; i < std::ssize(flags); ++i)
    options.push_back({flags[i].name, required_argument, nullptr, kFirstFlag + i});
  options.emplace_back();

  for (int found = 0; (found = getopt_long(argc, argv, ":ho:", options.data(), nullptr)) != -1;) {
    if (found == 'h' || found == 'V') {
      std::cout << (found == 'h' ? kHelp : Text("train-artifacts ", Version(), "\n"));
      return std::nullopt;
    }
    if (found == ':') return BadOption(Quote(argv[optind - 1]), " needs a value.");
    if (found == '?') {
      const std::string word = optopt == 0 ? argv[optind - 1] : std::string{'-', char(optopt)};
      return BadOption("there is no option ", Quote(word), ".");
    }
    Flag& flag = flags[found == 'o' ? 0 : found - kFirstFlag];
    if (!flag.parse(optarg))
      return BadOption("--", flag.name, " must be ", flag.expected, ", not ", Quote(optarg), ".");
    flag.is_missing = false;
  }
  if (argc - optind != 1) return BadOption("give one FOLDER of artifacts.");
  request.folder = argv[optind];
  for (const Flag& flag : flags) {
    if (flag.is_missing) return BadOption("--", flag.name, " is required.");
  }
  return request;
}

}  // namespace onnxgrad::cli

// generate-artifacts: the command-line front of onnxgrad::GenerateArtifacts.

#include <iostream>
#include <string>
#include <variant>

#include "flags.h"
#include "onnxgrad/artifacts.h"
#include "onnxgrad/messages.h"
#include "process.h"

namespace onnxgrad::cli {
namespace {

// One line on a terminal that is overwritten in place. Logs get none of it.
class ProgressLine {
 public:
  void Show(const Progress& progress) {
    if (progress.total == 0) return Print(progress.stage);
    constexpr uint64_t kWidth = 30;
    std::string bar(kWidth * progress.done / progress.total, '#');
    bar.resize(kWidth, '.');
    Print(progress.stage + " [" + bar + "] " +
          std::to_string(100 * progress.done / progress.total) + "%");
  }
  void Clear() { Print(""); }

 private:
  void Print(const std::string& text) {
    if (!is_terminal_ || text == shown_) return;
    std::cerr << '\r' + std::string(shown_.size(), ' ') + '\r' + text;
    shown_ = text;
  }

  bool is_terminal_ = ErrorsGoToTerminal();
  std::string shown_;
};

ExitCode Generate(Request& request) {
  PrepareProcess();
  CatchInterruptions();

  ProgressLine line;
  request.options.on_progress = [&line](const Progress& progress) {
    line.Show(progress);
    return !WasInterrupted();
  };
  const absl::StatusOr<Report> report = GenerateArtifacts(request.model, request.options);
  line.Clear();

  if (!report.ok()) {
    std::cerr << "error: " << SpellOptions(std::string(report.status().message())) << '\n';
    return absl::IsInvalidArgument(report.status()) ? ExitCode::kBadUsage : ExitCode::kRefused;
  }
  for (const std::string& warning : report->warnings)
    std::cerr << "warning: " << SpellOptions(warning) << '\n';
  std::cout << FormatReport(*report);
  return ExitCode::kDone;
}

ExitCode Run(int argc, const char* const* argv) {
  std::variant<Request, ExitCode> parsed = ParseFlags(argc, argv);
  Request* request = std::get_if<Request>(&parsed);
  const ExitCode code = request != nullptr ? Generate(*request) : std::get<ExitCode>(parsed);
  if (std::cout.flush()) return code;
  std::cerr << "error: cannot write to the standard output\n";
  return ExitCode::kRefused;
}

}  // namespace
}  // namespace onnxgrad::cli

int main(int argc, char** argv) { return static_cast<int>(onnxgrad::cli::Run(argc, argv)); }
